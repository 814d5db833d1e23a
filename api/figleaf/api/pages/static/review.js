// Event handlers for the keyboard shortcuts and the buttons, and the renewal of claims.

import { initializeOptions, toggleBlur, toggleZoom } from "./blur.js";
import { getCurrentCard, isQueue, refreshCards, restoreSkipped } from "./cards.js";
import { submitDecision, undoLastAction } from "./decisions.js";
import { toggleRule } from "./grounds.js";
import { $ } from "./requests.js";
import { panByKey, selectView, stepView } from "./viewer.js";

const CLAIM_RENEWAL_MS = 20_000; // well below CLAIM_SECONDS on the server
const EMPTY_POLL_MS = 3_000;
const IDLE_TIMEOUT_MS = 300_000; // without input for this long, claims are no longer renewed

let lastInputAt = Date.now();
let lastRefreshAt = Date.now();
let unconfirmed = null; // the form and the action that a dialog asks about

// An action asks for confirmation if there is a dialog with the id `confirm-ACTION`.
// Use the dialog's submit event: its close event fires later, when it may have been reopened.
document.addEventListener("submit", (event) => {
  const [form, action] = [event.target, event.submitter?.value];
  if (form.closest("dialog[id^=confirm-]") && action === "yes") submitDecision(...unconfirmed);
  if (!("actionForm" in form.dataset)) return;
  event.preventDefault();
  const dialog = document.getElementById(`confirm-${action}`);
  if (action === "undo") undoLastAction();
  else if (!dialog) submitDecision(form, action);
  else if (form.ariaDisabled !== "true") {
    unconfirmed = [form, action];
    dialog.showModal();
  }
});

// The second click of a double click would hit whichever button has replaced the first.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(":is([data-action-form], dialog, #failures) button")) {
    event.preventDefault();
    event.stopImmediatePropagation();
  }
}, { capture: true });

document.addEventListener("click", (event) => {
  lastInputAt = Date.now();
  const button = event.target.closest("button, [data-select-view]");
  if (!button) return;
  const [card, dataset] = [button.closest(".card"), button.dataset];
  if (dataset.show) toggleBlur(card, dataset.show);
  if (dataset.rule) toggleRule(button);
  if (dataset.step) stepView(card, Number(dataset.step));
  if (dataset.selectView) selectView(card, Number(dataset.selectView));
  if ("zoom" in dataset) toggleZoom(card);
  if (button.id === "open-help") $("#help").showModal();
  if (button.id === "unskip") restoreSkipped();
});

document.addEventListener("keydown", (event) => {
  lastInputAt = Date.now();
  const [key, card] = [event.key.toLowerCase(), getCurrentCard()];
  // A held-down Enter would press a button, and then confirm the dialog that it opens.
  if (key === "enter" && event.repeat && event.target.matches("button")) event.preventDefault();
  const isTyping = event.target.matches("input:not([type=file]), textarea, select") || $("dialog[open]");
  const activatesControl = key === " " && event.target.matches(":is(button, input, summary):not(.thumbnails *)");
  if (isTyping || activatesControl || event.ctrlKey || event.metaKey || event.altKey) return;
  if (document.body.classList.contains("keyless")) return;
  if (card && panByKey(card, key)) return event.preventDefault();
  const selector = `[data-key="${CSS.escape(key)}"]`;
  const button = card?.querySelector(selector) ?? $(`.site-header ${selector}`);
  const isUndo = key === "u" && $("#undo");
  if (!button && !isUndo && key !== "/") return;
  event.preventDefault();
  if (event.repeat) return; // a key that is held down must not decide the whole queue
  if (key === "/") location.assign("/review/search");
  else if (isUndo) undoLastAction();
  else if (button.matches("textarea")) button.focus();
  else button.click();
});

setInterval(() => {
  const now = Date.now();
  let isDue = Boolean($(".page-image #cards[data-pending]"));
  if (isQueue() && !document.hidden) {
    const elapsed = now - lastRefreshAt;
    const isActive = now - lastInputAt < IDLE_TIMEOUT_MS;
    isDue = getCurrentCard() ? elapsed > CLAIM_RENEWAL_MS && isActive : elapsed > EMPTY_POLL_MS;
  }
  if (getCurrentCard()?.dataset.previews === "pending") isDue ||= !document.hidden && now - lastInputAt < IDLE_TIMEOUT_MS;
  if (isDue) {
    lastRefreshAt = now;
    refreshCards();
  }
}, 1000);

initializeOptions();
