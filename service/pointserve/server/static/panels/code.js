// The Python text: coloured, and copied on request.

import { element, find } from "./dom.js";

const TOKENS = {
  string: /"(?:\\.|[^"\\])*"/,
  keyword: /\b(?:import|as|with)\b/,
  number: /\b\d[\d_.]*/,
  function: /\w+(?=\()/,
  plain: /\w+|[^\w"]+/,
};
const TOKEN = new RegExp(
  Object.entries(TOKENS)
    .map(([kind, { source }]) => `(?<${kind}>${source})`)
    .join("|"),
  "g",
);

export function showCode(text) {
  const tokens = Array.from(text.matchAll(TOKEN), ({ 0: token, groups }) => {
    const kind = Object.keys(groups).find((name) => groups[name]);
    return kind === "plain" ? token : element(`span.${kind}`, token);
  });
  find("#python code").replaceChildren(...tokens);
}

export async function copyCode() {
  const [code, button] = [find("#python code"), find("#copy")];
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from a page that comes over plain HTTP from another machine.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
