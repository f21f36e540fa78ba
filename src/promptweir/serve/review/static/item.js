// Rendering of a queue item, as a list row and in the detail panel.

import { createElement } from "./dom.js";
import { formatCount, formatTimestamp } from "./format.js";
import { renderHighlightedText, renderPreview, renderReasons, renderVerdict } from "./prompt.js";

export const LABEL_NAMES = ["harmless", "attack"];
const SELECTION_REASON_CAPTIONS = {
  unsure: "Near the block threshold",
  sample_allowed: "Random sample of allowed traffic",
  sample_blocked: "Random sample of blocked traffic",
};

function renderLabelBadge({ label }) {
  return label !== null && createElement("span", { class: `badge ${LABEL_NAMES[label]}` }, LABEL_NAMES[label]);
}

export function renderListRow(item, onClick) {
  return createElement("li", { click: onClick },
    createElement("div", { class: "row" }, renderVerdict(item), renderLabelBadge(item),
      item.times_seen > 1 && createElement("span", { class: "repeat-count" }, `×${formatCount(item.times_seen)}`)),
    renderPreview(item));
}

function describeSelection({ source, is_queued, reason }) {
  if (source === "page") return "Added by a reviewer";
  return is_queued ? SELECTION_REASON_CAPTIONS[reason] : "Stored for lookup by id";
}

export function renderItemDetails(item) {
  const metadata = {
    Picked: describeSelection(item),
    Role: item.role,
    Policy: item.policy,
    Source: item.source,
    Model: item.model_version,
    ...(item.verdict_id && { Blocked: formatTimestamp(item.last_blocked) }),
    Seen: item.times_seen > 1
      ? `${formatCount(item.times_seen)} times, last on ${formatTimestamp(item.last_seen)}`
      : formatTimestamp(item.first_seen),
    Length: `${formatCount(Array.from(item.text).length)} characters${item.excerpt ? ", truncated. A label applies to the whole text" : ""}`,
    Id: item.verdict_id ?? item.id,
  };
  return [
    createElement("div", { class: "row" }, renderVerdict(item), renderLabelBadge(item),
      item.reviewer && createElement("span", { class: "muted" }, `by ${item.reviewer}`)),
    item.conflict && createElement("p", { class: "conflict" }, item.conflict),
    item.text ? renderHighlightedText(item) : createElement("p", { class: "muted" }, "No text is stored for this block."),
    renderReasons(item),
    createElement("dl", {}, Object.entries(metadata).map(([name, value]) =>
      createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)))),
  ].filter(Boolean);
}
