// A card's viewer: selecting a view, zooming and panning.

const PAN_FRACTION = 0.25; // of the frame's size, for each key press
const PAN_DIRECTIONS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

const getFrame = (card) => card.querySelector(".preview .frame");
export const isZoomed = (card) => getFrame(card).classList.contains("zoomed");

// Display the view at position `number`, counted from 1.
export function selectView(card, number) {
  setZoom(card, false);
  for (const element of card.querySelectorAll("[data-view]")) {
    element.toggleAttribute("data-current", Number(element.dataset.view) === number);
  }
  for (const button of card.querySelectorAll("[data-select-view]")) {
    button.ariaCurrent = Number(button.dataset.selectView) === number;
  }
  card.querySelector(".filmstrip [aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  getFrame(card).scrollIntoView({ block: "nearest" });
}

// Move by `offset` views, and wrap around at either end.
export function stepView(card, offset) {
  const viewCount = card.querySelectorAll(".view").length;
  const index = Number(card.querySelector(".view[data-current]").dataset.view) - 1;
  selectView(card, ((index + offset + viewCount) % viewCount) + 1);
}

export function setZoom(card, shouldZoom) {
  const frame = getFrame(card);
  card.querySelector("[data-zoom]").ariaPressed = frame.classList.toggle("zoomed", shouldZoom);
  if (shouldZoom) frame.tabIndex = 0; // so that it can be scrolled with the shortcuts disabled
  else frame.removeAttribute("tabindex");
  frame.scrollTo((frame.scrollWidth - frame.clientWidth) / 2, (frame.scrollHeight - frame.clientHeight) / 2);
}

// Pan a zoomed `card` if `key` is an arrow key, and return whether it was.
export function panByKey(card, key) {
  if (!isZoomed(card) || !(key in PAN_DIRECTIONS)) return false;
  const [frame, [x, y]] = [getFrame(card), PAN_DIRECTIONS[key]];
  frame.scrollBy(x * PAN_FRACTION * frame.clientWidth, y * PAN_FRACTION * frame.clientHeight);
  return true;
}

document.addEventListener("pointermove", (event) => {
  const isDragging = event.pointerType === "mouse" && event.buttons === 1;
  if (isDragging) event.target.closest?.(".zoomed .view")?.parentElement.scrollBy(-event.movementX, -event.movementY);
});
