// The address ends in #anchor?menu=choice, so a link to a subsection keeps what is selected.
function readAddress() {
  const [anchor, query] = location.hash.slice(1).split("?");
  return { anchor, choices: new URLSearchParams(query) };
}

function writeAddress(anchor, choices) {
  history.replaceState(null, "", `#${anchor}${choices.size ? `?${choices}` : ""}`);
}

function getMenuKey(menu) {
  return menu.id || `${menu.closest("figure").id}.${menu.name}`;
}

function restoreMenus(root) {
  const { choices } = readAddress();
  for (const menu of root.querySelectorAll("select")) {
    const choice = choices.get(getMenuKey(menu));
    if (choice !== null && choice !== menu.value && [...menu.options].some((option) => option.value === choice)) {
      selectOption(menu, choice);
    }
  }
}

function selectOption(menu, value) {
  menu.value = value;
  for (const type of ["input", "change"]) menu.dispatchEvent(new Event(type, { bubbles: true }));
}

function revealElement(element) {
  for (let parent = element; parent; parent = parent.parentElement) {
    if (parent.tagName === "DETAILS") parent.open = true;
    if (parent.matches(".panel[hidden]")) selectOption(parent.parentElement.querySelector("select"), parent.dataset.name);
  }
  element.scrollIntoView();
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

function followAddress() {
  restoreMenus(document);
  const target = document.getElementById(readAddress().anchor);
  if (target) revealElement(target);
}

document.addEventListener("change", ({ target: menu }) => {
  if (menu.tagName !== "SELECT") return;
  const panels = menu.id ? menu.closest(".chooser").querySelectorAll(":scope > .panel") : [];
  panels.forEach((panel, index) => (panel.hidden = index !== menu.selectedIndex));
  const { anchor, choices } = readAddress();
  choices.set(getMenuKey(menu), menu.value);
  writeAddress(anchor, choices);
});

document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (!link) return;
  event.preventDefault();
  history.pushState(null, "");
  writeAddress(link.hash.slice(1), readAddress().choices);
  followAddress();
});

addEventListener("hashchange", followAddress);
followAddress();

let collapsedBeforePrint = [];
addEventListener("beforeprint", () => {
  document.querySelectorAll("img").forEach((image) => (image.loading = "eager"));
  collapsedBeforePrint = [...document.querySelectorAll("section:not(.screen-only) details:not([open])")];
  collapsedBeforePrint.forEach((details) => (details.open = true));
});
addEventListener("afterprint", () => collapsedBeforePrint.forEach((details) => (details.open = false)));
