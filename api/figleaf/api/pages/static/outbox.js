// The decisions that the server has not confirmed. They survive a reload and a sign-in in this tab.

const STORAGE_KEY = "unsavedDecisions";
const ACTION_LABELS = { block_list: "Block and list" };
const UNCONFIRMED = "The page was closed before Figleaf confirmed it.";

// Each has `imageId`, `name`, `action`, `fields` and, once it has failed, `error` and `canRetry`.
let decisions = JSON.parse(sessionStorage[STORAGE_KEY] ?? "[]").map((decision) =>
  decision.error ? decision : { ...decision, error: UNCONFIRMED, canRetry: true },
);
let isLeavingSafely = false;

function describeDecision({ action, name }) {
  const label = ACTION_LABELS[action] ?? action[0].toUpperCase() + action.slice(1).replaceAll("_", " ");
  return `${label} “${name}”`;
}

function renderFailure(decision) {
  const item = document.querySelector("#failure-template").content.firstElementChild.cloneNode(true);
  item.querySelector("a").href = `/review/pictures/${decision.imageId}`;
  item.querySelector("a").textContent = describeDecision(decision);
  item.querySelector(".cause").textContent = decision.error;
  const resendButton = item.querySelector("[data-resend]");
  resendButton?.toggleAttribute("disabled", !decision.canRetry);
  resendButton?.addEventListener("click", () => document.dispatchEvent(new CustomEvent("resend", { detail: decision })));
  item.querySelector("[data-discard]").addEventListener("click", () => removeDecisions((each) => each === decision));
  return item;
}

const failureElements = new WeakMap(); // kept between updates, so that a click or the focus is not lost

function updateOutbox() {
  sessionStorage[STORAGE_KEY] = JSON.stringify(decisions);
  const list = document.querySelector("#failures");
  const failures = decisions.filter((decision) => decision.error);
  for (const failure of failures.filter((each) => !failureElements.has(each))) {
    failureElements.set(failure, list.appendChild(renderFailure(failure)));
  }
  const elements = failures.map((failure) => failureElements.get(failure));
  for (const child of [...list.children]) if (!elements.includes(child)) child.remove();
  const saving = decisions.filter((decision) => !decision.error).map(describeDecision);
  const status = document.querySelector("#saving");
  if (status) status.textContent = saving.length ? `Saving ${saving.length > 1 ? `${saving.length} decisions` : "decision"}: ${saving.join(", ")}…` : "";
}

function removeDecisions(shouldRemove) {
  decisions = decisions.filter((decision) => !shouldRemove(decision));
  updateOutbox();
}

export const isSaving = (imageId) => decisions.some((each) => each.imageId === imageId && !each.error);
export const hasFailed = (imageId) => decisions.some((each) => each.imageId === imageId && each.error);

// Add a copy of `decision` as being saved, and return it. It supersedes the failures of its image, unless it is a skip.
export function markSaving({ imageId, name, action, fields }) {
  const decision = { imageId, name, action, fields };
  decisions.push(decision);
  removeDecisions((each) => each.error && each.imageId === imageId && (action !== "skip" || each.action === "skip"));
  return decision;
}

export function markSaved(decision) {
  removeDecisions((each) => each === decision);
}

export function markFailed(decision, error, canRetry) {
  Object.assign(decision, { error, canRetry });
  updateOutbox();
}

// Go to `url` in this tab without a warning, since the decisions are displayed there too.
export function navigateSafely(url) {
  isLeavingSafely = true;
  location.assign(url);
}

document.addEventListener("click", (event) => {
  const isSameTab = !(event.ctrlKey || event.metaKey || event.shiftKey);
  if (isSameTab && event.target.closest("#failures a")) isLeavingSafely = true;
});
document.addEventListener("submit", (event) => {
  if (event.target.matches("[action='/review/sign-in']")) isLeavingSafely = true;
});
addEventListener("beforeunload", (event) => {
  if (decisions.length && !isLeavingSafely) event.preventDefault();
});

updateOutbox();
