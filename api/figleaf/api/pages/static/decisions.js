// Sending a moderator's decisions, and undoing them.

import { buildPageUrl, getCards, isQueue, mergePage, showNotice } from "./cards.js";
import { hasFailed, isSaving, markFailed, markSaved, markSaving } from "./outbox.js";
import { $, enqueueTask, fetchPage } from "./requests.js";

const CONFLICT = 409;

let pendingUndoCount = 0;
let lastImageId = null; // of the last decision

function readDecision(form, action) {
  const fields = Object.fromEntries(new FormData(form));
  return { imageId: fields.image_id, name: form.closest("[data-name]").dataset.name, action, fields };
}

async function sendDecision(decision) {
  const { imageId, action, fields } = decision;
  const url = isQueue() ? buildPageUrl() : `/review/pictures/${imageId}`;
  const body = new URLSearchParams({ ...fields, action });
  const { status, page, error } = await fetchPage(url, { method: "POST", body });
  if (error) markFailed(decision, error, status !== CONFLICT);
  else markSaved(decision);
  // A decision can be sent again from any page, also from that of another image.
  if (isQueue() || $("#cards")?.dataset.source === url) mergePage(page, { isRequested: action === "undo" });
  if (error && $("#notice")) showNotice("");
}

function enqueueDecision(unsent) {
  const decision = markSaving(unsent);
  lastImageId = decision.imageId;
  // Display the next card immediately, unless it may be a copy of the escalated one.
  const isDecided = (card) => card.dataset.id === decision.imageId || decision.action === "escalate";
  if (isQueue()) for (const card of getCards().filter(isDecided)) card.remove();
  enqueueTask(() => sendDecision(decision));
}

export function submitDecision(form, action) {
  const decision = readDecision(form, action);
  // During an undo, a decision would be meant for the restored image, which is not yet displayed.
  if (pendingUndoCount || form.ariaDisabled === "true" || isSaving(decision.imageId)) return;
  enqueueDecision(decision);
  if (isQueue()) scrollTo(0, 0);
}

export function undoLastAction() {
  pendingUndoCount += 1;
  // The action to undo is known only after all earlier requests have finished.
  enqueueTask(async () => {
    try {
      const form = $("#undo form");
      if (hasFailed(lastImageId)) showNotice("Nothing was undone, since your last decision is not saved.");
      else if (form) await sendDecision(markSaving(readDecision(form, "undo")));
      else showNotice("There is nothing to undo.");
    } finally {
      pendingUndoCount -= 1;
    }
  });
}

document.addEventListener("resend", (event) => enqueueDecision(event.detail));
