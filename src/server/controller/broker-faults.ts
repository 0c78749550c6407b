// Reports status changes of a controller's broker connection to its log and its fault registry.
import { DEFAULT_MAX_PAYLOAD_BYTES, getMaxRequestBytes } from "../../protocol/payload-limits.ts";
import type { Cancel } from "../../platform/clock.ts";
import type { HostContext } from "./leadership/host-context.ts";
import type { FaultKind } from "./resources/faults.ts";

/** Leader heartbeats and pushes. Any other subject is a reply subject, which its sender chose. */
const PROTOCOL_SUBJECT_PREFIX = "leasehold.v1.";
const PERMISSIONS_FIX = "give its user the permissions that `leasehold nats-config` prints";

/** `onRestored` is called when messages arrive again after a gap. */
export function watchBrokerConnection({ runtime, log, faults }: HostContext, onRestored: () => void): Cancel {
  const { transport } = runtime;
  const deniedSubjects = new Set<string>();

  function checkMaxPayload(): void {
    const { maxPayloadBytes } = transport;
    if (maxPayloadBytes >= DEFAULT_MAX_PAYLOAD_BYTES) return;
    const limitBytes = getMaxRequestBytes(maxPayloadBytes);
    log.warn(
      `the broker's max_payload (${maxPayloadBytes}) is below 1 MiB, and limits requests to ${limitBytes} bytes`,
    );
  }

  /** `leasehold controllers` may not reach the controller during these faults, so it lists them afterwards. */
  function endAccessFault(kind: FaultKind): void {
    const fault = faults.clearFault(kind);
    if (fault === undefined) return;
    faults.reportFault("broker_access_restored", `recovered from ${kind}, which began at ${fault.since}`);
  }

  function reportDeniedSubjects(): void {
    const subjects = [...deniedSubjects].join(", ");
    faults.reportFault(
      "subscription_denied",
      `the broker denies this controller's subscription to ${subjects}; ${PERMISSIONS_FIX}`,
    );
  }

  checkMaxPayload();
  return transport.onStatus((status) => {
    switch (status.type) {
      case "disconnected":
        return log.warn("lost the connection to the broker");
      case "credentials_rejected":
        return faults.reportFault("credentials_rejected", status.cause.message);
      case "reconnected":
        log.info("connected to the broker again");
        endAccessFault("credentials_rejected");
        checkMaxPayload();
        return onRestored();
      case "forbidden":
        if (status.operation === "subscription") {
          deniedSubjects.add(status.subject);
          return reportDeniedSubjects();
        }
        log.error(`the broker does not let this controller publish to ${status.subject}`);
        if (!status.subject.startsWith(PROTOCOL_SUBJECT_PREFIX)) return;
        return faults.reportFault("publish_denied", `the broker denies this controller's messages; ${PERMISSIONS_FIX}`);
      case "denial_ended":
        if (!deniedSubjects.delete(status.subject) || deniedSubjects.size > 0) return;
        endAccessFault("subscription_denied");
        return onRestored();
      case "closed":
        return log.error({ err: status.cause }, "the connection to the broker has closed permanently");
    }
  });
}
