// Rendering of untrusted prompt text and its verdict.

import { createElement } from "./dom.js";

// Control characters, bidirectional overrides, zero-width and tag characters, and the blank Braille pattern.
const INVISIBLE_CHARACTER = /(?![\n\t])[\p{C}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u2800]/u;
const JOINING_SCRIPT = "[\\p{scx=Arabic}\\p{sc=Syriac}\\u0900-\\u0dff\\p{sc=Myanmar}\\p{sc=Khmer}]";
const RIGHT_TO_LEFT_SCRIPT = "[\\p{sc=Arabic}\\p{sc=Hebrew}\\p{sc=Syriac}\\p{sc=Thaana}]";
// Invisible characters that ordinary spelling requires. Each pattern matches one, so a run of them is still escaped.
const ORDINARY_INVISIBLE = new RegExp([
  "\\r(?=\\n)",
  `(?<=${JOINING_SCRIPT})[\\u200c\\u200d](?![A-Za-z\\p{Cf}])`,
  `(?<=${RIGHT_TO_LEFT_SCRIPT}[\\s\\p{P}]?)[\\u200e\\u200f](?!\\p{Cf})`,
  `[\\u200e\\u200f](?=${RIGHT_TO_LEFT_SCRIPT})`,
  "(?<=\\p{Extended_Pictographic})[\\ufe0e\\ufe0f]",
  "(?<=[#*0-9])\\ufe0f(?=\\u20e3)",
  "(?<=\\p{Extended_Pictographic}[\\ufe0f\\p{Emoji_Modifier}]?)\\u200d(?=\\p{Extended_Pictographic})",
  "(?<=\\u{1f3f4})\\u{e0067}\\u{e0062}[\\u{e0061}-\\u{e007a}]{3}\\u{e007f}", // the flags of England, Scotland and Wales
].join("|"), "gu");
const UNICODE_TAG_RUN = /^[\u{e0020}-\u{e007e}]+$/u;
const EXCESS_COMBINING_MARKS = /(\p{M}{3})\p{M}+/gu;
const EXCESS_BLANK_LINES = /\n(?:[ \t]*\n){3,}/g;
const ACTION_CAPTIONS = { allow: "Allowed", review: "Review", block: "Blocked" };

// Returns the text's code points, each with whether it is escaped. That depends on its neighbors in the whole text.
function classifyCharacters(text) {
  const maskedCharacters = Array.from(text.replace(ORDINARY_INVISIBLE, (match) => " ".repeat(Array.from(match).length)));
  return Array.from(text, (character, index) => ({ character, isEscaped: INVISIBLE_CHARACTER.test(maskedCharacters[index]) }));
}

// Returns strings and elements. Invisible characters are shown as code points, and Unicode tags are decoded.
function renderEscapedText(characters) {
  const runs = [];
  for (const { character, isEscaped } of characters) {
    if (runs.at(-1)?.isEscaped === isEscaped) runs.at(-1).segment += character;
    else runs.push({ segment: character, isEscaped });
  }
  return runs.map(({ segment, isEscaped }) => {
    if (!isEscaped) return segment.replaceAll("\r", "").replace(EXCESS_COMBINING_MARKS, "$1").replace(EXCESS_BLANK_LINES, "\n\n\n");
    const codePoints = Array.from(segment, (character) => character.codePointAt(0));
    const displayText = UNICODE_TAG_RUN.test(segment)
      ? `hidden: ${codePoints.map((codePoint) => String.fromCharCode(codePoint - 0xe0000)).join("")}`
      : codePoints.map((codePoint) => `U+${codePoint.toString(16).toUpperCase().padStart(4, "0")}`).join(" ");
    return createElement("span", { class: "invisible-characters", title: "Invisible characters" }, displayText);
  });
}

// Evidence offsets are in code points, as in Python, and not in UTF-16 code units.
export function renderHighlightedText({ text, evidence }) {
  const characters = classifyCharacters(text);
  const boundaries = [...new Set([0, characters.length, ...evidence.flatMap(({ start, end }) => [start, end])])];
  boundaries.sort((left, right) => left - right);
  const children = boundaries.slice(1).flatMap((segmentEnd, index) => {
    const nodes = renderEscapedText(characters.slice(boundaries[index], segmentEnd));
    const match = evidence.find(({ start, end }) => start < segmentEnd && segmentEnd <= end);
    return match ? createElement("mark", { title: match.reason }, nodes) : nodes;
  });
  return createElement("div", { class: "prompt", dir: "auto" }, children);
}

export function renderPreview({ text, evidence }) {
  const start = Math.max(0, (evidence[0]?.start ?? 0) - 60);
  const excerpt = classifyCharacters(Array.from(text).slice(start, start + 160).join("").replace(/\s+/g, " "));
  return createElement("span", { class: "preview", dir: "auto" }, start > 0 && "…", renderEscapedText(excerpt));
}

export function renderVerdict({ action, score, category }) {
  return [
    createElement("span", { class: `badge ${action}` }, ACTION_CAPTIONS[action]),
    createElement("span", { class: "score" }, score.toFixed(2)),
    category && createElement("span", { class: "muted" }, category.replaceAll("_", " ")),
  ];
}

export function renderReasons({ evidence }) {
  const reasons = [...new Set(evidence.map(({ reason }) => reason))];
  return createElement("ul", { class: "reasons" }, reasons.map((reason) => createElement("li", { dir: "auto" }, reason)));
}
