// The client for the review API.

import { getElement } from "./dom.js";

const TOKEN_STORAGE_KEY = "promptweir-review-token";
const EXPIRED_STORAGE_KEY = "promptweir-review-expired";
const SLOW_RESPONSE_MS = 3000;
let slowRequestCount = 0, isSigningOut = false;

export const hasToken = () => localStorage.getItem(TOKEN_STORAGE_KEY) !== null;

// Returns whether the page was reloaded because the session expired. Only the first call after that returns true.
export function consumeExpiredFlag() {
  const isExpired = sessionStorage.getItem(EXPIRED_STORAGE_KEY) !== null;
  sessionStorage.removeItem(EXPIRED_STORAGE_KEY);
  return isExpired;
}

// Shows a banner while any request has been pending for longer than SLOW_RESPONSE_MS.
async function fetchWithSlowBanner(url, options) {
  let isSlow = false;
  const updateBanner = (increment) => (getElement("slow-banner").hidden = (slowRequestCount += increment) === 0);
  const timer = setTimeout(() => {
    isSlow = true;
    updateBanner(1);
  }, SLOW_RESPONSE_MS);
  try {
    return await fetch(url, options);
  } finally {
    clearTimeout(timer);
    if (isSlow) updateBanner(-1);
  }
}

export async function sendRequest(path, { method = "GET", query = {}, body } = {}) {
  const response = await fetchWithSlowBanner(`api/${path}?${new URLSearchParams(query)}`, {
    method,
    headers: { "Content-Type": "application/json", "X-Review-Token": localStorage.getItem(TOKEN_STORAGE_KEY) ?? "none" },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Error("The service is unreachable.");
  });
  if (response.ok) return response;
  if (response.status === 401 && path !== "login") {
    if (!isSigningOut) sessionStorage.setItem(EXPIRED_STORAGE_KEY, "true");
    clearSession();
  }
  const { detail, error, item } = await response.json().catch(() => ({}));
  const message = detail ?? error?.message ?? `The service returned HTTP ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, item });
}

export const getJson = async (path, query) => (await sendRequest(path, { query })).json();
export const postJson = async (path, body = {}) => (await sendRequest(path, { method: "POST", body })).json();

export async function startSession(name, password) {
  localStorage.setItem(TOKEN_STORAGE_KEY, (await postJson("login", { name, password })).token);
}

export async function endSession() {
  isSigningOut = true; // a poll that fails with 401 from now on is not an expiry
  try {
    await postJson("logout");
  } catch (error) {
    isSigningOut = false;
    throw error;
  }
  clearSession();
}

// The reload removes every prompt from the DOM and from memory.
function clearSession() {
  localStorage.removeItem(TOKEN_STORAGE_KEY);
  location.reload();
}
