// The item list, the selection and labeling. The DOM is updated only after the service has stored a label.

import { getJson, postJson, sendRequest } from "./api.js";
import { bindTabs, createElement, getElement, showToast } from "./dom.js";
import { formatCompactCount, formatCount } from "./format.js";
import { LABEL_NAMES, renderItemDetails, renderListRow } from "./item.js";

const PAGE_SIZE = 50, MAX_PAGE_SIZE = 500;
// An item that appears without the reviewer selecting it cannot be labeled sooner than this.
const MIN_DISPLAY_MS = 300;
const SEARCH_DEBOUNCE_MS = 200;
const undoStack = []; // label ids
let filter = { status: "waiting", search: "" }; // replaced on each change, so it also identifies a list
let loadedFilter, notice, displayedItem, labelableFrom = 0, searchTimer;
let items = [], selectedIndex = 0, storesText = true, lastAction = Promise.resolve();

// Runs `action` after all earlier actions have settled, so that fast key presses apply in order.
export function enqueueAction(action) {
  return (lastAction = lastAction.then(() => action()).catch((error) => showToast(error.message, true)));
}

// Returns null if the filter changed while the request was in flight.
async function fetchPage(query) {
  const requestedFilter = filter, page = await getJson("items", { ...filter, ...query });
  if (requestedFilter !== filter) return null;
  getElement("load-more").hidden = !page.has_more;
  return page;
}

export async function loadItems() {
  const page = await fetchPage({});
  if (!page) return;
  [items, notice, selectedIndex, loadedFilter] = [page.items, page.notice, 0, filter];
  updateList();
}

const selectNewItems = (fetchedItems) => fetchedItems.filter(({ id }) => items.every((item) => item.id !== id));

// Review order changes with each label, so the waiting list is read from its start until the maximum page size.
async function loadMoreItems() {
  const fitsOnePage = items.length + PAGE_SIZE <= MAX_PAGE_SIZE;
  const page = await fetchPage(fitsOnePage ? { limit: items.length + PAGE_SIZE } : { offset: items.length });
  if (page) items = [...items, ...selectNewItems(page.items)];
  updateList();
}

// Keeps the order and the selected item, removes the items that no longer wait, and appends new ones.
async function refreshWaitingItems() {
  if (!isWaitingList() || loadedFilter !== filter || items.length > MAX_PAGE_SIZE) return;
  const page = await fetchPage({ limit: Math.max(PAGE_SIZE, items.length) });
  if (!page) return;
  const selectedItem = items[selectedIndex], waitingIds = new Set(page.items.map(({ id }) => id));
  const retainedItems = items.filter((item) => item === selectedItem || waitingIds.has(item.id));
  const newItems = selectNewItems(page.items).slice(0, Math.max(PAGE_SIZE, items.length) - retainedItems.length);
  if (items.length && retainedItems.length === items.length && !newItems.length) return;
  items = [...retainedItems, ...newItems];
  selectedIndex = Math.max(0, items.indexOf(selectedItem));
  updateList();
}

const isWaitingList = () => filter.status === "waiting" && !filter.search;

export function updateCounts({ counts, stores_text }) {
  for (const button of getElement("statuses").querySelectorAll(":has(b)")) {
    button.lastChild.textContent = formatCompactCount(counts[button.value]);
    button.title = formatCount(counts[button.value]);
  }
  storesText = stores_text;
  // An empty result is requested again, because a block is stored about a second after its id is returned.
  const isIncomplete = () => loadedFilter !== filter || (!items.length && !isWaitingList());
  enqueueAction(() => (isIncomplete() ? loadItems() : refreshWaitingItems()));
}

export function moveSelection(offset) {
  selectItem(selectedIndex + offset, true);
}

const canLabel = () => Boolean(displayedItem?.text) && !displayedItem.isSubmitting && performance.now() >= labelableFrom;

function updateButtons() {
  for (const id of LABEL_NAMES) getElement(id).setAttribute("aria-disabled", !canLabel());
  getElement("delete").disabled = !displayedItem;
  getElement("undo").disabled = !undoStack.length;
  if (performance.now() < labelableFrom) setTimeout(updateButtons, labelableFrom - performance.now() + 1);
}

// The item is captured at the time of the key press, before the action is queued.
export function labelSelectedItem(label) {
  if (!canLabel()) return;
  const item = displayedItem;
  item.isSubmitting = true;
  updateButtons();
  enqueueAction(async () => {
    try {
      await submitLabel("label", { item: item.id, label }, item);
      if (matchesFilter(item)) selectedIndex += items[selectedIndex] === item ? 1 : 0;
      else await removeFromList(item);
    } finally {
      item.isSubmitting = false;
      updateList(true);
    }
  });
}

// Updates `item` with the stored label: this one or, after a conflict, the other reviewer's.
export async function submitLabel(path, body, item) {
  const response = await postJson(path, { ...body, seen_labeled_at: item.labeled_at ?? 0 }).catch((error) => {
    if (error.status !== 409) throw error;
    const { label, reviewer, labeled_at } = error.item;
    Object.assign(item, { label, reviewer, labeled_at, conflict: `${error.message} Label it again to replace that label.` });
    throw new Error(item.conflict);
  });
  Object.assign(item, { label: body.label, reviewer: getElement("reviewer").textContent, conflict: null });
  undoStack.push(response.label_id);
  updateButtons();
  notifyQueueChange(`Labeled ${LABEL_NAMES[body.label]}`);
}

export async function undoLabel() {
  if (!undoStack.length) return showToast("Nothing to undo");
  const { item } = await postJson("undo", { label_id: undoStack.at(-1) }).catch((error) => {
    if (error.status === 404) undoStack.pop();
    throw error;
  });
  undoStack.pop();
  notifyQueueChange(item ? "Label undone" : "Label undone, and its text erased");
  if (filter.search || !item) return loadItems();
  const listIndex = items.findIndex(({ id }) => id === item.id);
  selectedIndex = listIndex < 0 ? selectedIndex : listIndex;
  items.splice(selectedIndex, listIndex < 0 ? 0 : 1, ...(matchesFilter(item) ? [item] : []));
  updateList();
}

function notifyQueueChange(message) {
  showToast(message);
  document.dispatchEvent(new Event("queuechange"));
}

// The result of an id lookup stays in the list, whatever its label.
function matchesFilter(item) {
  const isLookupResult = Boolean(item.verdict_id) || filter.search.toLowerCase().includes(item.id);
  return isLookupResult || filter.status === "all" || filter.status === (LABEL_NAMES[item.label] ?? "waiting");
}

async function removeFromList(item) {
  if (!items.includes(item)) return;
  const selectedItem = items[selectedIndex];
  items = items.filter((other) => other !== item);
  if (selectedItem !== item) selectedIndex = items.indexOf(selectedItem);
  if (!items.length) await loadItems();
}

function deleteSelectedItem() {
  const item = displayedItem;
  if (!item || !confirm("Permanently delete this text and its labels?")) return;
  enqueueAction(async () => {
    await sendRequest(`items/${encodeURIComponent(item.id)}`, { method: "DELETE" });
    await removeFromList(item);
    notifyQueueChange("Deleted");
    updateList();
  });
}

async function downloadExport(query) {
  const blob = await (await sendRequest("export", { query })).blob();
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: `promptweir-${query.status}.${query.format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function updateList(isItemChanged = false) {
  getElement("items").replaceChildren(...items.map((item, index) => renderListRow(item, () => selectItem(index, true))));
  if (isItemChanged && displayedItem) renderSelectedItem();
  selectItem(selectedIndex, false);
}

function selectItem(index, isSelectedByReviewer) {
  selectedIndex = Math.max(0, Math.min(index, items.length - 1));
  const rows = getElement("items").children, row = rows[selectedIndex], list = getElement("list-viewport");
  [...rows].forEach((other) => other.setAttribute("aria-current", other === row));
  if (displayedItem !== items[selectedIndex] || !displayedItem) {
    displayedItem = items[selectedIndex];
    labelableFrom = isSelectedByReviewer ? 0 : performance.now() + MIN_DISPLAY_MS;
    // scrollIntoView would also scroll the document on a narrow viewport.
    if (row) list.scrollTop = Math.min(row.offsetTop, Math.max(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight));
    renderSelectedItem();
  }
  updateButtons();
}

function renderSelectedItem() {
  const detailPanel = getElement("item");
  detailPanel.replaceChildren(
    ...(displayedItem ? renderItemDetails(displayedItem) : [createElement("p", { class: "empty" }, getEmptyListMessage())]),
  );
  detailPanel.scrollTop = 0;
  const textPanel = detailPanel.querySelector(".prompt"), firstMark = textPanel?.querySelector("mark");
  if (firstMark) textPanel.scrollTop = firstMark.offsetTop - textPanel.clientHeight / 3;
}

function getEmptyListMessage() {
  if (loadedFilter !== filter) return "Loading…";
  if (filter.search) return notice ?? "Nothing matches that search.";
  if (!storesText) return "Verdicts are counted, but no text is stored. To review prompts, set review.store_text = true.";
  return filter.status === "waiting" ? "Nothing is waiting. New items will appear here." : "No items have this status.";
}

// The list is cleared at once, so that no label can apply to an item of the previous list.
function updateFilter(changes, delayMs) {
  [filter, items] = [{ ...filter, ...changes }, []];
  getElement("load-more").hidden = true;
  updateList();
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => enqueueAction(() => loadedFilter === filter || loadItems()), delayMs);
}

getElement("search").addEventListener("input", ({ target }) => updateFilter({ search: target.value.trim() }, SEARCH_DEBOUNCE_MS));
bindTabs(getElement("statuses"), (status) => updateFilter({ status }, 0));
LABEL_NAMES.forEach((id, label) => {
  // `detail` is 2 for the second click of a double click.
  getElement(id).addEventListener("click", ({ detail }) => detail < 2 && labelSelectedItem(label));
});
getElement("undo").addEventListener("click", () => enqueueAction(undoLabel));
getElement("delete").addEventListener("click", deleteSelectedItem);
getElement("load-more").addEventListener("click", () => enqueueAction(loadMoreItems));
for (const [id, overrides] of Object.entries({
  "export-jsonl": { format: "jsonl" },
  "export-csv": { format: "csv" },
  "export-labels": { format: "jsonl", status: "labeled", search: "" },
})) {
  getElement(id).addEventListener("click", () => {
    const query = { ...filter, ...overrides };
    enqueueAction(() => downloadExport(query));
  });
}
