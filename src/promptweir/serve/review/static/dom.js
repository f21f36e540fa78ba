// DOM construction. Elements are built only from nodes and text; no string is parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, attributes, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// An attribute whose value is a function becomes an event listener. Falsy children are skipped.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

export function bindTabs(tabGroup, onSelect) {
  for (const button of tabGroup.children) {
    button.addEventListener("click", () => {
      for (const sibling of tabGroup.children) sibling.setAttribute("aria-pressed", sibling === button);
      onSelect(button.value);
    });
  }
}

let toastTimer;
export function showToast(message, isError = false) {
  const toast = getElement("toast");
  Object.assign(toast, { textContent: message, className: isError ? "visible error" : "visible" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.className = ""), isError ? 8000 : 2000);
}
