// The lists of work, and actions on one execution or on all that match.
import { describe, expect, test } from "vitest";
import { readAllEvents } from "../../support/rig.ts";
import { isBrowserMissing } from "./browser.ts";
import { createIds, createManualWork, startDashboard } from "./dashboard.ts";

describe.skipIf(isBrowserMissing)("the dashboard's lists of work", () => {
  test("an interrupt is shown as requested until the work stops, and applies only to the attempt that was shown", async () => {
    const { open, submit, pool, addMember } = await startDashboard();
    const { work, resolvers } = createManualWork();
    await addMember({ work: (lease) => work(lease).then(() => lease.signal.throwIfAborted()) });
    const ref = await submit("a", "e1");
    const { page, getButton, getPanel } = await open("section=work");
    await getButton("Interrupt e1").click();
    await page.getByLabel("Requeue it").check();
    await getButton("Interrupt execution").click();
    await page.getByText("The interrupt was requested.").waitFor();
    await getPanel("Work").getByText("requeue requested").waitFor();
    expect(await pool.execution(ref)).toMatchObject({ status: "leased", interruption: "requeue" });

    await getButton("Interrupt e1").click();
    await page.getByText("attempt 1").waitFor();
    resolvers.get("e1")!();
    await expect.poll(() => pool.execution(ref)).toMatchObject({ status: "leased", attempts: 2 });
    await getButton("Interrupt execution").click();
    await page.getByText("Nothing changed: that attempt is no longer running.").waitFor();
    expect((await pool.execution(ref)).interruption).toBeUndefined();
  });

  test("rows do not move under the pointer, and the focus stays in the panel when its row is removed", async () => {
    const { open, submit, pool } = await startDashboard();
    const [first] = await Promise.all(createIds("e", 3).map((id) => submit("a", id)));
    const { page, getButton, expectRows } = await open("section=work");
    await getButton("Cancel e1").hover();
    await pool.cancel(first!);
    await page.getByText("paused under the pointer").waitFor();
    await page.mouse.down();
    await page.mouse.up();
    expect(await page.locator(".subject").innerText()).toBe("e1 of tenant a");

    await pool.cancel({ tenantId: "a", executionId: "e1" });
    await expectRows("Work", 0).toEqual([["e2"]]);
    await page.keyboard.press("Escape");
    expect(await page.evaluate("document.activeElement.querySelector('h2').textContent")).toBe("Work");

    // The banner of a paused pool moves the table down by about one row.
    await submit("a", "e3");
    await page.mouse.move(0, 0);
    await getButton("Cancel e3").hover();
    await pool.pause();
    await page.getByText("The pool is paused, so").waitFor();
    await page.mouse.down();
    await page.mouse.up();
    expect(await page.getByRole("dialog").count()).toBe(0);
  });

  test("a list has a total, both orders and a previous page, and the queue is read without a cursor", async () => {
    const { open, submit, pool, http } = await startDashboard();
    await Promise.all(createIds("e", 1_100).map((id) => submit("a", id)));
    await pool.cancelMany({ tenantId: "a", limit: 60 });
    const { page, getButton, getPanel, expectRows } = await open("section=work&status=cancelled", {
      viewport: { width: 1280, height: 600 },
    });
    await page.getByText("1–50 of 60").waitFor();
    await expectRows("Work", 0).toSatisfy((rows) => rows[0][0] === "e59");
    await getButton("Next page").click();
    await page.getByText("51–60 of 60").waitFor();
    await getButton("Previous page").click();
    await page.getByText("1–50 of 60").waitFor();
    await page.getByLabel("Order").selectOption("oldest");
    await expectRows("Work", 0).toSatisfy((rows) => rows[0][0] === "e0");

    await page.getByRole("searchbox", { name: "Tenant" }).fill("a\t");
    await page.keyboard.press("Enter");
    await getButton("Queue").click();
    await page.getByLabel("Order").selectOption("");
    await page.getByText("1–50 of at least 1,000").waitFor();
    await getButton("Next page").click();
    await page.getByText("51–100 of").waitFor();
    expect((await getPanel("Work").boundingBox())!.y).toBeGreaterThanOrEqual(0);
    const { body } = await http.get("/dashboard/pools/etl/snapshot?views=queue&after=450");
    expect(body.queue).toMatchObject({ next: null, isTruncated: true, entries: { length: 50 } });

    await page.getByRole("searchbox", { name: "Pipeline" }).fill("other");
    await page.keyboard.press("Enter");
    await page.getByText("Nothing that matches the filter is queued.").waitFor();
    await getPanel("Work").getByText("tenant a, pipeline other").waitFor();
  });

  test("a bulk action applies to exactly the matches that it counted, and reports a partial failure", async () => {
    const { open, submit, pool } = await startDashboard();
    await Promise.all([...createIds("e", 600).map((id) => submit("a", id)), submit("b", "other")]);
    const { page, getButton } = await open("section=work&tenantId=a");
    await getButton("Cancel all queued…").click();
    await page.getByRole("dialog", { name: "Cancel 600 queued executions?" }).getByText("tenant a").waitFor();
    await submit("a", "later");
    await pool.cancel({ tenantId: "a", executionId: "e7" });
    await getButton("Cancel 600").click();
    await page.getByText("599 executions cancelled; 1 had changed status meanwhile.").waitFor();
    expect((await pool.queue()).entries.map(({ executionId }) => executionId).sort()).toEqual(["later", "other"]);

    await pool.configure({ tenants: { a: { maxQueued: 101 } } });
    await getButton("Cancelled").click();
    await getButton("Retry all cancelled…").click();
    await getButton("Retry 600").click();
    await page
      .getByRole("dialog")
      .getByText(/^Failed: .*so far, 100 executions retried/)
      .waitFor();
    await pool.configure({ tenants: { a: null } });
    await getButton("Retry 600").click();
    await page.getByText("600 executions retried.").waitFor();
    const retries = await readAllEvents(pool, { types: ["ExecutionRetried"] });
    expect(retries.map(({ actor }) => actor.name)).toEqual(Array(600).fill("dashboard"));
  });

  test("more than a batch of rejected matches does not block a bulk action", async () => {
    const { open, submit, pool } = await startDashboard();
    await Promise.all(createIds("e", 260).map(async (id) => pool.cancel(await submit("full", id))));
    await pool.cancel(await submit("other", "last"));
    await pool.configure({ tenants: { full: { maxQueued: 0 } } });
    const { page, getButton } = await open("section=work&status=cancelled");
    await getButton("Retry all cancelled…").click();
    await getButton("Retry 261").click();
    await page.getByText("(so far, 1 execution retried; 260 got an error)").waitFor();
    expect((await pool.queue()).entries).toMatchObject([{ executionId: "last" }]);
  });

  test("a bulk action above the count's limit says so, can be stopped, and reaches every match", async () => {
    const { open, submit, pool } = await startDashboard();
    await Promise.all(createIds("e", 5_300).map((id) => submit("a", id)));
    const { page, getButton } = await open("section=work");
    const firstBatch = Promise.withResolvers<void>();
    await page.route("**/cancel", (route) => firstBatch.promise.then(() => route.continue()), { times: 1 });
    const startCancelling = async () => {
      await getButton("Cancel all queued…").click();
      await page.getByRole("dialog", { name: "Cancel at least 5,000 queued executions?" }).waitFor();
      await getButton("Cancel all").click();
    };
    await startCancelling();
    await page.getByRole("progressbar").waitFor();
    await getButton("Close").click();
    firstBatch.resolve();
    await page.getByText("Stopped: 250 executions cancelled.").waitFor();
    await startCancelling();
    await page.getByText("5,050 executions cancelled.").waitFor();
    expect((await pool.info()).counts.queued).toBe(0);
  });

  test("a list says what retention or a snapshot has left out", async () => {
    const { open, submit, pool } = await startDashboard();
    await pool.cancel(await submit("a", "trimmed"));
    await pool.configure({ retentionMs: 1 });
    await expect.poll(() => pool.compact().then(() => pool.executions())).toMatchObject({ entries: [] });
    await pool.configure({ retentionMs: null, contentRetentionMs: 1 });
    await pool.cancel(await submit("a", "before", { input: 1 }));
    await expect
      .poll(() => pool.compact().then(() => pool.executions()))
      .toMatchObject({ entries: [{ isErased: true }] });
    await pool.configure({ contentRetentionMs: null });
    await pool.cancel(await submit("a", "after"));
    const { position } = await pool.info();
    const { page, getLink, expectRows } = await open("section=work&status=cancelled");
    await expectRows("Work", 0, 4).toEqual([
      ["after", expect.any(String)],
      ["before", expect.stringContaining("content removed")],
    ]);
    await page.getByText("Retention has removed the work that had finished").waitFor();

    await page.goto(`${page.url()}&at=${position}`);
    await page.getByText("Only submits since").waitFor();
    await expectRows("Work", 0).toEqual([["after"]]);
    await getLink("Replay the whole history").click();
    await expectRows("Work", 0).toEqual([["after"], ["before"]]);
  });

  test("at desktop and phone width, similar tenant names differ and the actions are in sight", async () => {
    const { open, submit } = await startDashboard();
    await Promise.all(createIds("customer-000", 9).map((id) => submit(id, `${"long-".repeat(30)}${id}`)));
    await submit("W".repeat(256), "e", { pipeline: "W".repeat(256) });
    const { page, getPanel, openSection } = await open();
    for (const [width, section] of [
      [1280, "Overview"],
      [1280, "Work"],
      [390, "Overview"],
      [390, "Work"],
    ] as const) {
      await page.setViewportSize({ width, height: 800 });
      await openSection(section);
      await getPanel("Work").locator(".act").first().waitFor();
      const clippedNames = await page
        .locator(".id[title^=customer] .text")
        .evaluateAll((spans) => spans.filter((span: any) => span.scrollWidth > span.clientWidth).length);
      expect(clippedNames).toBe(0);
      const { x, width: buttonWidth } = (await getPanel("Work").locator(".act").last().boundingBox())!;
      const panel = (await getPanel("Work").boundingBox())!;
      expect(x + buttonWidth).toBeLessThan(panel.x + panel.width);
      expect(await page.evaluate("document.documentElement.scrollWidth")).toBe(width);
    }
  });
});
