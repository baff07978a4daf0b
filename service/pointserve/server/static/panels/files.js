// The two ways to hand over a file: the picker, and a drop anywhere on the page.

import { find } from "./dom.js";

export function listenForFiles(open) {
  const picker = find("#file");
  find("#open").onclick = () => picker.click();
  picker.onchange = () => {
    if (picker.files.length) open([...picker.files]);
    picker.value = ""; // So that the same file can be chosen again.
  };

  const highlight = (on) => document.body.classList.toggle("dragging", on);
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(true);
  });
  addEventListener("dragleave", () => highlight(false));
  addEventListener("drop", (event) => {
    highlight(false);
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    open([...event.dataTransfer.files]);
  });
}
