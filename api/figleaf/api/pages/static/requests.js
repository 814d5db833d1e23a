// Requests for pages. Each response is a whole page, which the caller merges into the current one.

import { navigateSafely } from "./outbox.js";

const TIMEOUT_MS = 20_000;

export const $ = (selector) => document.querySelector(selector);

let requestChain = Promise.resolve();
let pendingCount = 0;

export const getPendingCount = () => pendingCount;

// Run the async function `task` after all earlier ones, so that requests follow the input order.
export function enqueueTask(task) {
  pendingCount += 1;
  requestChain = requestChain.then(task).catch(reportError).finally(() => (pendingCount -= 1));
}

// Send a request, and resolve to { status, page, error }. `error` is null on success, and `page`
// is null if the response is not a review page. The timeout restarts whenever the upload advances.
export function fetchPage(url, { method = "GET", body = null, contentType, onProgress } = {}) {
  const request = Object.assign(new XMLHttpRequest(), { responseType: "document" }); // fetch reports no progress
  let timer;
  const restartTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(() => request.abort(), TIMEOUT_MS);
  };
  request.open(method, url);
  request.setRequestHeader("X-CSRF-Token", $("[name=csrf]").value);
  if (contentType) request.setRequestHeader("Content-Type", contentType);
  request.upload.addEventListener("progress", (event) => {
    restartTimer();
    onProgress?.(event.loaded / event.total);
  });
  return new Promise((resolve) => {
    request.addEventListener("loadend", () => {
      clearTimeout(timer);
      resolve(parseResponse(request));
    });
    restartTimer();
    request.send(body);
  });
}

function parseResponse({ status, response: page }) {
  if (!page?.querySelector("#error")) return { status: 0, page: null, error: "Figleaf did not respond." };
  if (status === 401 || page.querySelector(".page-sign_in")) {
    // This runs after the caller has recorded the failure.
    setTimeout(navigateSafely, 0, `/review/sign-in?${new URLSearchParams({ then: location.pathname + location.search })}`);
    return { status: 401, page: null, error: "Your session had ended." };
  }
  // A sign-in in another tab replaces the session, and with it the token.
  const account = page.querySelector(".account");
  if (account) {
    $("[name=csrf]").value = account.querySelector("[name=csrf]").value;
    $(".key-name").textContent = account.querySelector(".key-name").textContent;
  }
  const error = page.querySelector("#error span")?.textContent.trim();
  return { status, page, error: status === 200 ? null : error || "The request failed." };
}
