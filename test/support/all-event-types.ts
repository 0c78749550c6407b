// A short, deterministic history from the real rules, with every event type except `LedgerImported`.
import { Driver } from "./driver.ts";
import { registerFromReplacedLedger } from "./mixed-histories.ts";

export function createAllEventTypes() {
  const driver = new Driver({ tenants: { zeta: { rateLimit: { max: 1, perMs: 1_000 } } } });
  const shop = { instance: "shop", dedupeKey: "sync" };
  driver.submit("acme", "orders", { ...shop, input: { since: "2027-01-01", city: "Zürich" } });
  driver.submit("acme", "click", { ...shop, executionClass: 0 });
  driver.submit("acme", "later", { instance: "shop", delayMs: 500 });
  driver.submit("zeta", "slow", { leaseTtlMs: 1_000 });
  driver.submit("zeta", "unwanted");
  driver.sendRequest("cancel", { tenantId: "zeta", executionId: "unwanted", actor: "operator" });

  const firstMember = driver.registerProcess("m1", { slots: 2 });
  const { token } = firstMember.listLeases()[0]!;
  firstMember.sendRequest("commit", { token, sequence: 1, state: { cursor: "42" } });
  firstMember.sendRequest("commit", { token, submit: [{ executionId: "later", pipeline: "sync", instance: "shop" }] });
  firstMember.sendRequest("progress", { token, sequence: 1, progress: { rows: 7 } });
  firstMember.sendRequest("extend", { token, ttlMs: 3_600_000 });
  firstMember.sendRequest("resume", { slots: 2, leases: firstMember.listLeases().map((lease) => lease.token) });
  driver.advanceTime(1_000);
  firstMember.release("completed", { output: { rows: 42 }, workMs: 900 });
  firstMember.sendRequest("leave", {});

  const secondMember = driver.registerProcess("m2", { busy: ["m2"] });
  secondMember.sendRequest("heartbeat", { busy: [] });
  driver.sendRequest("interrupt", { tenantId: "zeta", executionId: "slow" });
  secondMember.release("failed", { error: { code: "interrupted", message: "stopped" } });
  driver.advanceTime(1_000);
  secondMember.timeOut();
  driver.sendRequest("retry", { tenantId: "zeta", executionId: "slow" });

  driver.sendRequest("pause", { reason: "maintenance" });
  driver.sendRequest("setState", { tenantId: "acme", instance: "archive", name: "note", value: "repaired" });
  driver.sendRequest("pause", { tenantId: "acme", instance: "archive" });
  driver.sendRequest("unpause", { tenantId: "acme", instance: "archive" });
  driver.sendRequest("unpause", {});
  driver.sendRequest("ensureSchedule", {
    tenantId: "acme",
    scheduleId: "often",
    everyMs: 1_000,
    submit: { pipeline: "tick" },
  });
  driver.advanceTime(1_000);
  driver.sendRequest("pause", { tenantId: "acme", scheduleId: "often", reason: "holiday" });
  driver.sendRequest("unpause", { tenantId: "acme", scheduleId: "often" });
  driver.sendRequest("removeSchedule", { tenantId: "acme", scheduleId: "often" });

  const poller = { tenantId: "acme", containerId: "poller" };
  driver.sendRequest("ensureContainer", { tenantId: "zeta", containerId: "old" });
  driver.sendRequest("removeContainer", { tenantId: "zeta", containerId: "old" });
  driver.registerProcess("w1", { role: "worker" });
  const worker = driver.registerProcess("w1", { role: "worker" });
  driver.sendRequest("ensureContainer", { ...poller, metadata: { region: "eu" } });
  const containerToken = worker.listLeases()[0]!.token;
  worker.sendRequest("containerFailed", {
    token: containerToken,
    failures: 1,
    error: { code: "work_failed", message: "no route" },
  });
  registerFromReplacedLedger(worker, containerToken + 1);
  worker.sendRequest("reclaim", { ...poller, previousToken: containerToken + 1, metadata: { region: "eu" } });
  worker.sendRequest("restoreState", { ...poller, state: { offset: "9" } });
  worker.sendRequest("register", { role: "worker" });
  return driver;
}
