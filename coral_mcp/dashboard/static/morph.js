// Updates the DOM in place, which preserves typed text, focus, open <details>, scroll positions and chart zoom.

export function morph(old, fresh) {
  const wanted = [...fresh.childNodes];
  const spare = Map.groupBy(old.childNodes, key);
  const kept = wanted.map((node) => spare.get(key(node))?.shift());
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  wanted.forEach((node, index) => {
    const match = kept[index];
    if (match) update(match, node);
    if (match && match === next) next = next.nextSibling;
    else old.insertBefore(match ?? node, next);
  });
}

const key = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (old.hasAttribute("data-chart")) {
    old.dataset.chart = fresh.dataset.chart;
  } else if (!old.isEqualNode(fresh)) {
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && name !== "style" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    morph(old, fresh);
  }
}
