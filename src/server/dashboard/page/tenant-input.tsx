import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { formatTypedId, parseTypedId } from "./find.tsx";
import { navigate } from "./route.ts";
import { useViewContext } from "./view-context.ts";

/** Edits the route's `tenantId` as the user types. */
export function TenantInput({ label }: { label: string }): JSX.Element {
  const { tenantId } = useViewContext().route;
  // The id lacks a space that the user has just typed at its end.
  const [typedText, setTypedText] = useState("");
  return (
    <input
      type="search"
      class="tenant-input"
      aria-label={label}
      placeholder={label}
      autocomplete="off"
      autocapitalize="off"
      spellcheck={false}
      value={parseTypedId(typedText) === tenantId ? typedText : formatTypedId(tenantId)}
      onInput={({ currentTarget: { value } }) => {
        setTypedText(value);
        navigate({ tenantId: parseTypedId(value), instance: undefined }, { shouldReplace: true });
      }}
    />
  );
}
