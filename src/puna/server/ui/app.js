// Entry point: navigation, and the two side panels, which become popovers in a narrow window.

import { refreshModels } from "./catalog.js";
import { selectChat } from "./chats.js";
import { focusMessageBox } from "./composer.js";
import { getElement } from "./dom.js";
import { runMonitor } from "./monitor.js";
import "./pulls.js";
import { renderChatList } from "./sidebar.js";
import { createStoredValue } from "./storage.js";
import "./transcript.js";

const isSidebarDocked = matchMedia("(min-width: 800px)");
const isMonitorDocked = matchMedia("(min-width: 1100px)");
const showsMonitor = createStoredValue("showsMonitor", true);

function updateLayout() {
  getElement("sidebar").popover = isSidebarDocked.matches ? null : "auto";
  getElement("show-sidebar").hidden = isSidebarDocked.matches;
  getElement("monitor").popover = isMonitorDocked.matches ? null : "auto";
  getElement("monitor").hidden = isMonitorDocked.matches && !showsMonitor.get();
  getElement("show-monitor").ariaExpanded = isMonitorDocked.matches ? String(showsMonitor.get()) : null;
}

function closeSidebar() {
  if (getElement("sidebar").popover) getElement("sidebar").togglePopover(false);
}

function showView() {
  const view = location.hash === "#models" ? "models" : "chat";
  for (const element of document.querySelectorAll("[data-view]")) element.hidden = element.dataset.view !== view;
  getElement("models-link").ariaCurrent = view === "models" ? "page" : null;
  closeSidebar();
  if (view === "chat") {
    selectChat(location.hash.split("/")[1]);
    focusMessageBox();
  } else {
    renderChatList();
    getElement("pull-name").focus();
  }
  refreshModels();
}

getElement("new-chat").onclick = () => {
  if (location.hash !== "#chat") history.pushState(null, "", "#chat");
  showView();
};
getElement("sidebar").onclick = ({ target }) => target.closest("a") && closeSidebar();
getElement("show-monitor").onclick = () => {
  if (!isMonitorDocked.matches) return;
  showsMonitor.set(!showsMonitor.get());
  updateLayout();
};
isSidebarDocked.onchange = isMonitorDocked.onchange = updateLayout;
addEventListener("hashchange", showView);
addEventListener("focus", refreshModels);
updateLayout();
showView();
runMonitor();
