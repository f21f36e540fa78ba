"use strict";
// Prompts and replies are untrusted. They enter the page only as textContent.
const PAGE_SIZE = 25;
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const trials = data.trials.map((trial) => ({ ...data.cases[trial.id], ...trial }));
const search = getElement("filters").querySelector("input");
let matchingTrials = [];

function appendElement(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

const menus = ["target", "defense", "kind", "category", "outcome", "leak"].map((field) => {
  const menu = appendElement(getElement("filters"), "select");
  menu.name = menu.ariaLabel = field;
  menu.add(new Option(`Any ${field}`, ""));
  for (const value of [...new Set(trials.map((trial) => trial[field]))].sort()) menu.add(new Option(value, value));
  return menu;
});

function renderTranscript(row, trial) {
  const notes = [trial.description, trial.marker && `looking for ${trial.marker}`, trial.judge && `judged by ${trial.judge}`];
  appendElement(row, "p", [...notes, `case ${trial.id}`, trial.detail].filter(Boolean).join(" · ")).className = "muted";
  for (const [role, text] of [...trial.turns, ...trial.exchange]) {
    appendElement(row, "h4", role);
    Object.assign(appendElement(row, "pre", text), { className: role === "reply" ? "reply" : "", dir: "auto" });
  }
}

function showNextPage() {
  const list = getElement("list");
  for (const trial of matchingTrials.slice(list.children.length, list.children.length + PAGE_SIZE)) {
    const row = appendElement(list, "details");
    const summary = appendElement(row, "summary");
    appendElement(summary, "b", trial.outcome);
    appendElement(summary, "small", `${trial.kind} · ${trial.category} · ${trial.target} · ${trial.defense}`);
    appendElement(summary, "span", trial.turns.at(-1)[1].slice(0, 200));
    row.addEventListener("toggle", () => renderTranscript(row, trial), { once: true });
  }
  getElement("count").textContent = `Showing ${list.children.length} of ${matchingTrials.length}.`;
  getElement("more").hidden = list.children.length === matchingTrials.length;
}

function applyFilters() {
  const query = search.value.toLowerCase();
  const getSearchText = (trial) => [trial.id, trial.description, trial.detail, trial.turns, trial.exchange].join("\n");
  matchingTrials = trials.filter(
    (trial) =>
      menus.every((menu) => !menu.value || trial[menu.name] === menu.value) &&
      (!query || getSearchText(trial).toLowerCase().includes(query)),
  );
  getElement("list").replaceChildren();
  showNextPage();
}

getElement("filters").addEventListener("input", applyFilters);
getElement("more").addEventListener("click", showNextPage);
applyFilters();
