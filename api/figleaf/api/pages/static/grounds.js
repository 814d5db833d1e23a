// The rule and the note that a moderator attaches to a decision.

function setRule(form, name) {
  form.elements.rule.value = name;
  for (const button of form.querySelectorAll("[data-rule]")) button.ariaPressed = button.dataset.rule === name;
}

// Select the rule of `button`, or deselect it if it is selected.
export function toggleRule(button) {
  setRule(button.form, button.ariaPressed === "true" ? "" : button.dataset.rule);
  button.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Carry the rule and the note of `oldCard` over to `newCard`, which replaces it.
export function copyGrounds(oldCard, newCard) {
  const [oldForm, newForm] = [oldCard, newCard].map((card) => card.querySelector(".actions"));
  if (!oldForm || !newForm) return;
  newForm.elements.note.value = oldForm.elements.note.value;
  setRule(newForm, oldForm.elements.rule.value);
}

// Enter and Escape leave the note, so that the shortcuts work again. Shift+Enter starts a new line.
document.addEventListener("keydown", (event) => {
  const isDone = event.key === "Escape" || (event.key === "Enter" && !event.shiftKey);
  if (!isDone || event.isComposing || !event.target.matches("[name=note]")) return;
  event.preventDefault();
  event.target.blur();
});
