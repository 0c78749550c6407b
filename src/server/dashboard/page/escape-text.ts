// Escapes control characters in every text node, except line breaks and tabs. A `bdi` does not suffice: U+2069 ends its
// isolation, after which an id could reorder the text of a confirmation.
import type { ComponentChildren, VNode } from "preact";
import { escapeControlCharacters } from "../../../protocol/control-characters.ts";

function escapeChildren(children: ComponentChildren): ComponentChildren {
  if (Array.isArray(children)) return children.map(escapeChildren);
  if (typeof children !== "string") return children;
  return children.replaceAll("\r\n", "\n").replaceAll(/[^\n\t]+/g, escapeControlCharacters);
}

/** For Preact's `options.vnode`, which is called with each element that is created. */
export function escapeTextNodes({ props }: VNode): void {
  if (props.children !== undefined) props.children = escapeChildren(props.children);
}
