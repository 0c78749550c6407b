// Members of one pool key that declare the same set of pipelines are of one kind. Snapshots store the kind's id.
import { hash } from "node:crypto";
import type { AdvertisedPipeline } from "./catalog.ts";

export interface MemberKind {
  readonly id: string;
  /** Undefined for the kind that takes any pipeline. */
  readonly pipelines: ReadonlySet<string> | undefined;
}

export const ANY_PIPELINE_KIND: MemberKind = { id: "*", pipelines: undefined };

export function getMemberKind(declared: readonly Pick<AdvertisedPipeline, "name">[] = []): MemberKind {
  if (declared.length === 0) return ANY_PIPELINE_KIND;
  const pipelines = new Set(declared.map(({ name }) => name).sort());
  return { id: hash("sha256", [...pipelines].join("\n"), "base64url").slice(0, 16), pipelines };
}
