// Blurring and revealing of thumbnails, and the moderator's display options.

import { isZoomed, setZoom } from "./viewer.js";

const FIGURES = ["preview", "map"];

const bodyClasses = document.body.classList;
// Disabling the blur lasts until the tab is closed. The other options persist.
const getStorage = (option) => (option === "unblurred" ? sessionStorage : localStorage);
const initializedCards = new WeakSet();

function setRevealed(card, figureNames, isRevealed) {
  for (const name of figureNames) {
    const figure = card.querySelector(`.${name}`);
    figure.classList.toggle("revealed", isRevealed);
    figure.querySelector(".blur-toggle").setAttribute("aria-pressed", isRevealed);
  }
  if (!isRevealed && figureNames.includes("preview")) setZoom(card, false);
}

// Toggling the preview also toggles the skin map. The map reveals less, and can be shown alone.
export function toggleBlur(card, figureName) {
  const isRevealed = !card.querySelector(`.${figureName}`).classList.contains("revealed");
  setRevealed(card, figureName === "preview" ? FIGURES : [figureName], isRevealed);
}

// Zooming also reveals the preview, since a magnified image would show through the blur.
export function toggleZoom(card) {
  if (!card.querySelector(".preview img")) return;
  setRevealed(card, FIGURES, true);
  setZoom(card, !isZoomed(card));
}

// Set up `card` once. If it has no stored preview, display the local object URL `fileUrl`.
export function initializeCard(card, fileUrl) {
  if (initializedCards.has(card)) return;
  initializedCards.add(card);
  if (fileUrl && !card.querySelector(".preview img")) {
    const image = Object.assign(new Image(), { src: fileUrl, alt: "The image", draggable: false });
    const view = Object.assign(document.createElement("div"), { className: "view" });
    view.toggleAttribute("data-current");
    view.append(image);
    card.querySelector(".preview .frame").prepend(view);
    card.querySelector(".preview .captions").textContent = "Your file, as your browser shows it";
  }
  // Removing an image that fails to decode makes the frame's placeholder text visible.
  for (const image of card.querySelectorAll(".frame img")) image.decode().catch(() => image.remove());
  if (sessionStorage.unblurred) setRevealed(card, FIGURES, true);
}

// Restore each option from storage as a class of <body>, and store it when it changes.
export function initializeOptions() {
  for (const checkbox of document.querySelectorAll(".options input")) {
    const option = checkbox.name;
    checkbox.checked = bodyClasses.toggle(option, Boolean(getStorage(option)[option]));
    checkbox.addEventListener("change", () => {
      getStorage(option)[option] = bodyClasses.toggle(option, checkbox.checked) ? "on" : "";
      if (option !== "unblurred") return;
      for (const card of document.querySelectorAll(".card")) {
        setRevealed(card, FIGURES, checkbox.checked);
      }
    });
  }
}
