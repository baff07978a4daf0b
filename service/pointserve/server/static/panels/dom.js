// Elements are built, never parsed from text, so a file's name or a message cannot become markup.

export const find = (selector) => document.querySelector(selector);

/** `tag` may carry classes, as in "p.hint". Children that are null or false are left out. */
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child !== null && child !== false));
  return made;
}

export function withProperties(made, { style, ...properties }) {
  Object.assign(made.style, style);
  return Object.assign(made, properties);
}
