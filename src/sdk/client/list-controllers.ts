import { LeaseholdError } from "../../protocol/errors.ts";
import { LEDGER_PROBE_TIMEOUT_MS, CONTROLLER_LIST_SUBJECT } from "../../protocol/controller-list.ts";
import type { ControllerReport } from "../../protocol/controller-list.ts";
import { ADMIN, getInboxPrefix } from "../../protocol/subjects.ts";
import { sleep } from "../../platform/clock.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { parseMessage } from "../../platform/transport.ts";

/** The number of controllers is unknown, so replies are collected for this long. */
const REPLY_WINDOW_MS = LEDGER_PROBE_TIMEOUT_MS + 500;

export async function listControllers({ clock, random, transport }: Runtime): Promise<ControllerReport[]> {
  const inbox = `${getInboxPrefix("", ADMIN)}.${random.salt()}`;
  const reports: ControllerReport[] = [];
  let isForbidden = false;
  const subscriptions = [
    transport.subscribe(inbox, (message) => {
      const { result } = (parseMessage(message) ?? {}) as { result?: ControllerReport };
      if (result !== undefined) reports.push(result);
    }),
    transport.onStatus(({ type }) => (isForbidden ||= type === "forbidden")),
  ];
  transport.publish(CONTROLLER_LIST_SUBJECT, "{}", inbox);
  await sleep(clock, REPLY_WINDOW_MS);
  for (const cancel of subscriptions) cancel();
  if (isForbidden) throw new LeaseholdError("forbidden", "only an operator can list the controllers");
  return reports.sort((a, b) => a.host.localeCompare(b.host) || a.controllerId.localeCompare(b.controllerId));
}
