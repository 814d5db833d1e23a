// "Try an image": uploads files in order, lists their progress, and displays the selected one's card.

import { mergePage, showNotice } from "./cards.js";
import { $, enqueueTask, fetchPage } from "./requests.js";

const POLL_MS = 1000;
const MAX_FILES = 20; // in one selection
const MAX_BYTES = Number($("#file").dataset.maxBytes);

let uploadChain = Promise.resolve();
let selectedUpload = null;

function setStatus({ row }, content, isError = false) {
  row.querySelector(".upload-status").replaceChildren(content);
  row.querySelector(".upload-status").classList.toggle("failed", isError);
}

// Show the state in `page` in the row of `upload`, and poll until there is a verdict.
function updateRow(upload, page) {
  const { source, pending } = page.querySelector("#cards").dataset;
  upload.source = source;
  setStatus(upload, page.querySelector(".card .badge")?.cloneNode(true) ?? "For admins only");
  if (pending !== undefined) setTimeout(loadUpload, POLL_MS, upload);
}

function loadUpload(upload) {
  enqueueTask(async () => {
    const { status, page, error } = await fetchPage(upload.source);
    if (!error) return displayPage(upload, page);
    setStatus(upload, error, true);
    if (!status) setTimeout(loadUpload, POLL_MS, upload);
  });
}

function displayPage(upload, page) {
  updateRow(upload, page);
  if (upload === selectedUpload) mergePage(page, { fileUrl: upload.fileUrl });
}

function selectUpload(upload) {
  selectedUpload?.row.firstElementChild.removeAttribute("aria-current");
  selectedUpload = upload;
  upload.row.firstElementChild.ariaCurrent = true;
  for (const selector of ["#cards", "#undo"]) $(selector).replaceChildren();
  delete $("#cards").dataset.source;
  showNotice("");
  if (upload.source) loadUpload(upload);
}

async function sendFile(upload, file) {
  const progress = upload.row.querySelector("progress");
  const onProgress = (fraction) => (fraction < 1 ? (progress.value = fraction) : setStatus(upload, "Analyzing…"));
  const options = { method: "POST", body: file, contentType: "application/octet-stream", onProgress };
  const { page, error } = await fetchPage(`/review/try?${new URLSearchParams({ name: file.name })}`, options);
  if (error) setStatus(upload, error, true);
  else displayPage(upload, page);
}

function addFiles(files) {
  const uploads = [...files].map((file, index) => {
    const row = $("#upload-template").content.firstElementChild.cloneNode(true);
    const upload = { row, fileUrl: URL.createObjectURL(file), source: null };
    row.querySelector("bdi").textContent = file.name;
    row.addEventListener("click", () => selectUpload(upload));
    if (index >= MAX_FILES) setStatus(upload, `Not sent: the limit is ${MAX_FILES} files at a time.`, true);
    else if (file.size > MAX_BYTES) setStatus(upload, `The file is larger than ${MAX_BYTES.toLocaleString("en")} bytes.`, true);
    else uploadChain = uploadChain.then(() => sendFile(upload, file)).catch(reportError);
    return upload;
  });
  $("#uploads").prepend(...uploads.map((upload) => upload.row));
  $("#uploads").scrollTo(0, 0);
  if (uploads.length) selectUpload(uploads[0]);
}

$("#file").addEventListener("change", (event) => {
  addFiles(event.target.files);
  event.target.value = "";
  event.target.blur();
});
document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}
// A decision on the displayed card changes the outcome in its row.
new MutationObserver(() => {
  const badge = $(".card .badge");
  if (badge) setStatus(selectedUpload, badge.cloneNode(true));
}).observe($("#cards"), { childList: true });
