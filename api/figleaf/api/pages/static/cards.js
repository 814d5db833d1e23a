// The displayed cards, and how a response is merged into them.

import { initializeCard } from "./blur.js";
import { copyGrounds } from "./grounds.js";
import { $, enqueueTask, fetchPage, getPendingCount } from "./requests.js";

// After the displayed card changes unasked, ignore input that was not meant for the new one.
const INPUT_LOCK_MS = 1000;

export const getCurrentCard = () => $(".card");
export const getCards = (root = document) => [...root.querySelectorAll(".card")];
export const isQueue = () => Boolean($("#cards[data-queue]"));

export function showNotice(text) {
  $("#notice").textContent = $("#notice").title = text;
}

export function showError(text) {
  const banner = Object.assign(document.createElement("p"), { className: "banner" });
  const dismiss = Object.assign(document.createElement("button"), { className: "secondary" });
  dismiss.append("Dismiss");
  dismiss.addEventListener("click", () => banner.remove());
  banner.append(text, dismiss);
  $("#error").replaceChildren(banner);
}

// Merge `page` into the document. `isRequested` is true if the moderator asked for another card.
export function mergePage(page, { isRequested = false, fileUrl = null } = {}) {
  if (!$("#cards") || !page?.querySelector("#cards")) return;
  const notice = page.querySelector("#notice").textContent;
  if (notice) showNotice(notice);
  for (const selector of ["#counts", "#undo"]) {
    replaceIfChanged($(selector), page.querySelector(selector));
  }
  // While later requests are pending, this response may contain a card that is already decided.
  if (isQueue() && getPendingCount() > 1) return;
  const previousId = getCurrentCard()?.dataset.id;
  const wasTyping = document.activeElement.matches("[name=note]");
  const wasLoading = !$("#cards").children.length;
  mergeCards(page.querySelector("#cards"));
  for (const card of getCards()) initializeCard(card, fileUrl);
  const card = getCurrentCard();
  // If the card was replaced in mid-sentence, the next letters must not act as shortcuts.
  if (wasTyping) card?.querySelector("[name=note]")?.focus();
  if (!isQueue() || !card || card.dataset.id === previousId) return;
  scrollTo(0, 0);
  if (!isRequested && !wasLoading) {
    card.querySelector(".actions").ariaDisabled = true;
    setTimeout(() => (card.querySelector(".actions").ariaDisabled = null), INPUT_LOCK_MS);
  }
}

// Leave `element` alone if it is unchanged, so that it keeps the focus.
function replaceIfChanged(element, newElement) {
  if (element && newElement && element.innerHTML !== newElement.innerHTML) {
    element.replaceChildren(...newElement.childNodes);
  }
}

function mergeCards(newContainer) {
  const container = $("#cards");
  container.dataset.source = newContainer.dataset.source;
  container.toggleAttribute("data-pending", "pending" in newContainer.dataset);
  if (!getCards(newContainer).length) return replaceIfChanged(container, newContainer);
  const getKey = (card) => `${card.dataset.id} ${card.dataset.revision}`;
  const existingCards = new Map(getCards().map((card) => [getKey(card), card]));
  const newCards = getCards(newContainer).map((card) => mergeCard(existingCards.get(getKey(card)), card));
  for (const child of [...container.children]) if (!newCards.includes(child)) child.remove();
  newCards.forEach((card, index) => {
    const child = container.children[index] ?? null;
    if (child !== card) container.insertBefore(card, child);
  });
}

// Return the element for a card, keeping what the moderator has entered if its revision is unchanged.
function mergeCard(oldCard, newCard) {
  if (!oldCard) return newCard;
  if (oldCard.dataset.previews !== newCard.dataset.previews) {
    copyGrounds(oldCard, newCard);
    return newCard;
  }
  newCard.querySelector(".case details")?.toggleAttribute("open", Boolean(oldCard.querySelector(".case details[open]")));
  replaceIfChanged(oldCard.querySelector(".case"), newCard.querySelector(".case"));
  return oldCard;
}

// Return the URL of the displayed cards. In the queue, it also asks to keep their claims.
export function buildPageUrl() {
  const url = new URL($("#cards").dataset.source, location);
  if (isQueue()) for (const card of getCards()) url.searchParams.append("keep", card.dataset.id);
  return url;
}

export function refreshCards() {
  if (getPendingCount() || $("dialog[open]")) return;
  enqueueTask(async () => mergePage((await fetchPage(buildPageUrl())).page));
}

export function restoreSkipped() {
  enqueueTask(async () => {
    const { page, error } = await fetchPage(`/review/unskip${location.search}`, { method: "POST" });
    if (error) showError(error);
    else mergePage(page, { isRequested: true });
  });
}

for (const card of getCards()) initializeCard(card);
