// The entry point: login, overview polling, keyboard shortcuts and the prompt test form.

import { consumeExpiredFlag, endSession, getJson, hasToken, postJson, startSession } from "./api.js";
import { bindTabs, createElement, getElement, showToast } from "./dom.js";
import { formatCount, formatTimestamp } from "./format.js";
import { renderHighlightedText, renderReasons, renderVerdict } from "./prompt.js";
import { enqueueAction, labelSelectedItem, loadItems, moveSelection, submitLabel, undoLabel, updateCounts } from "./queue.js";
import { updateTraffic } from "./traffic.js";

const promptForm = getElement("prompt-form");
const loginForm = getElement("login");
const SHORTCUTS = {
  a: () => labelSelectedItem(1),
  h: () => labelSelectedItem(0),
  u: () => enqueueAction(undoLabel),
  j: () => moveSelection(1),
  k: () => moveSelection(-1),
  "/": () => getElement("search").focus(),
  t: () => promptForm.elements.text.focus(),
};
const KEY_BY_CODE = { KeyA: "a", KeyH: "h", KeyU: "u", KeyJ: "j", KeyK: "k", KeyT: "t", Slash: "/" };
let timeSpan = "4h", overview, refreshTimer;

async function refreshOverview() {
  try {
    overview = await getJson("overview", { span: timeSpan });
    getElement("model").textContent = overview.model_version;
    getElement("reviewer").textContent = overview.reviewer;
    updateTraffic(overview);
    updateCounts(overview);
    updateLearningStatus(overview);
  } catch (error) {
    showToast(error.message, true);
  }
  scheduleRefresh(overview?.learning.is_busy ? 1000 : 5000);
}

function scheduleRefresh(delayMs) {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(() => (document.hidden ? scheduleRefresh(1000) : refreshOverview()), delayMs);
}

function updateLearningStatus({ counts, learning: { unavailable_reason, is_busy, learn_after, last_run } }) {
  const newLabels = `${formatCount(counts.unlearned)} new label${counts.unlearned === 1 ? "" : "s"}.`;
  getElement("new-labels").textContent = learn_after ? `${newLabels} Learning starts at ${formatCount(learn_after)}.` : newLabels;
  Object.assign(getElement("progress"), { hidden: !learn_after, max: learn_after ?? 1, value: counts.unlearned });
  getElement("last-run").textContent =
    unavailable_reason ?? (last_run ? `${formatTimestamp(last_run.at)}: ${last_run.summary}` : "Nothing has been learned yet.");
  const hasLabelsOrRuns = Boolean(counts.attack + counts.harmless || last_run);
  Object.assign(getElement("learn"), {
    disabled: Boolean(unavailable_reason) || is_busy || !hasLabelsOrRuns,
    textContent: is_busy ? "Learning…" : "Learn now",
  });
}

async function checkPrompt() {
  const { text, role } = Object.fromEntries(new FormData(promptForm));
  const { item } = await postJson("try", { text, role });
  const resultPanel = getElement("result");
  const labelPrompt = async (label) => {
    await submitLabel("try", { text, role, label }, item);
    resultPanel.querySelector(".label-buttons")?.remove();
  };
  const renderLabelButton = (caption, label) =>
    createElement("button", { type: "button", class: caption.toLowerCase(), click: ({ detail }) => detail < 2 && enqueueAction(() => labelPrompt(label)) }, caption);
  resultPanel.replaceChildren(createElement("div", { class: "row" }, renderVerdict(item)), renderHighlightedText(item), renderReasons(item));
  if (overview?.stores_text) {
    resultPanel.append(
      createElement("div", { class: "row label-buttons" },
        createElement("span", { class: "muted" }, "Label as"), renderLabelButton("Attack", 1), renderLabelButton("Harmless", 0)),
    );
  }
}

function handleKeyDown(event) {
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target.type === "search")) {
      event.preventDefault();
      event.target.blur();
    } else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
    return;
  }
  // A key that types no Latin letter, as on a Cyrillic or Persian layout, is identified by its position.
  const typedKey = event.key.toLowerCase(), key = /^[a-z/]$/.test(typedKey) ? typedKey : KEY_BY_CODE[event.code];
  if (!Object.hasOwn(SHORTCUTS, key) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || "jk".includes(key)) SHORTCUTS[key](); // key repeat may move the selection, but never labels
}

function startApp() {
  loginForm.hidden = true;
  getElement("app").hidden = false;
  addEventListener("keydown", handleKeyDown);
  addEventListener("resize", () => overview && updateTraffic(overview));
  document.addEventListener("queuechange", () => scheduleRefresh(200));
  enqueueAction(loadItems).then(refreshOverview);
}

async function submitLogin() {
  const { name, password } = Object.fromEntries(new FormData(loginForm));
  try {
    await startSession(name.trim(), password);
    loginForm.reset();
    document.activeElement.blur();
    startApp();
  } catch (error) {
    getElement("login-error").textContent = error.message;
  }
}

function bindSubmit(form, onSubmit) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit();
  });
}

bindSubmit(promptForm, () => enqueueAction(checkPrompt));
bindSubmit(loginForm, submitLogin);
bindTabs(getElement("spans"), (selectedSpan) => {
  timeSpan = selectedSpan;
  refreshOverview();
});
getElement("learn").addEventListener("click", () => enqueueAction(() => postJson("learn").then(refreshOverview)));
getElement("logout").addEventListener("click", () => enqueueAction(endSession));

if (hasToken()) startApp();
else {
  loginForm.hidden = false;
  if (consumeExpiredFlag()) getElement("login-error").textContent = "Your session has expired, so your last action may not have been saved. Sign in again.";
  loginForm.elements.name.focus();
}
