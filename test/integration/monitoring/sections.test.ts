// The dashboard's Activity, Tenants, Schedules, State and System sections.
import type { BrowserContextOptions } from "playwright-core";
import { describe, expect, test } from "vitest";
import { waitForAbort } from "../../support/rig.ts";
import { isBrowserMissing, openPage } from "../dashboard/browser.ts";
import { startHttpServer } from "../http/http-server.ts";

const MARKUP = '<img src=x onerror="alert(1)">&amp;';
const PHONE = { viewport: { width: 390, height: 844 } };

async function openSection(http: { url: string; token: string }, section: string, options?: BrowserContextOptions) {
  const browser = await openPage(`${http.url}/#token=${http.token}&pool=etl&section=${section}`, options);
  const { page } = browser;
  const dialog = page.getByRole("dialog").and(page.locator("dialog"));
  return {
    ...browser,
    dialog,
    /** Opens the dialog of the button `name` by keyboard, fills in `fields` by label, and submits it with `verb`. */
    async runAction(name: string, verb: string, fields: Record<string, string> = {}) {
      await page.getByRole("button", { name, exact: true }).first().press("Enter");
      for (const [label, value] of Object.entries(fields)) await dialog.getByLabel(label).fill(value);
      await dialog.getByRole("button", { name: verb }).press("Enter");
    },
    expectNoOverflow: async () =>
      expect(await page.evaluate("document.documentElement.scrollWidth <= innerWidth")).toBe(true),
  };
}

describe.skipIf(isBrowserMissing)("the operators' sections in Chromium", () => {
  test("tenants are paged, searched, paused and limited", async () => {
    const { http, pool } = await startHttpServer();
    const tenantIds = Array.from({ length: 27 }, (_, index) => `customer-${10 + index}`);
    await Promise.all([...tenantIds, MARKUP, MARKUP].map((tenantId) => pool.submit({ tenantId, pipeline: "sync" })));
    const { page, getPanel, expectRows, runAction, dialog } = await openSection(http, "tenants");
    await expectRows("Tenants", 0, 1).toEqual([[MARKUP, "2"], ...tenantIds.slice(0, 24).map((id) => [id, "1"])]);
    await page.getByRole("button", { name: "Next page" }).press("Enter");
    await getPanel("Tenants").getByText("26–28 of 28").waitFor();
    await page.getByLabel("Search tenants").fill("IMG ");
    await getPanel("Tenants").getByText("1 of 28 match").waitFor();

    const editLimits = (fields: Record<string, string>) => runAction(`Limits of tenant ${MARKUP}`, "Save", fields);
    await editLimits({ Weight: "3", "Rate limit": "5" });
    await dialog.getByText("a rate limit needs both").waitFor();
    // The dialog sends only what was edited in it.
    await pool.configure({ tenants: { [MARKUP]: { maxQueued: 2 } } });
    await dialog.getByLabel("seconds").fill("60");
    await page.keyboard.press("Enter");
    await expectRows("Tenants", 4, 5).toEqual([["weight 3 · 5 per 1 min · backlog 2", "backlog full"]]);
    await editLimits({ Weight: "", "in executions": "" });
    await expectRows("Tenants", 4).toEqual([["5 per 1 min"]]);
    await runAction(`Pause tenant ${MARKUP}`, "Pause");
    await expectRows("Tenants", 5).toEqual([["paused"]]);
    expect(await pool.tenants()).toMatchObject([{ isPaused: true, weight: 1, rateLimit: { max: 5, perMs: 60_000 } }]);
    await runAction(`Resume tenant ${MARKUP}`, "Resume");
    await expectRows("Tenants", 5).toEqual([[""]]);

    await page.getByLabel("Search tenants").fill("__proto__");
    await runAction("Limits of tenant __proto__", "Save", { concurrent: "0" });
    await expectRows("Tenants", 0, 4).toEqual([["__proto__", "0 concurrent"]]);
    // An unlisted tenant whose id is a part of listed ones.
    await page.getByLabel("Search tenants").fill("customer-1");
    await runAction("Limits of tenant customer-1", "Save", { Weight: "2" });
    await expectRows("Tenants", 0, 4).toContainEqual(["customer-1", "weight 2"]);
    await runAction("Edit defaults of pool etl", "Save", { "in MiB": "0.5" });
    await getPanel("Pool").getByText("1,000,000 or 512 KiB").waitFor();
  });

  test("control characters are escaped, and run now submits only the definition that was shown", async () => {
    const { http, pool } = await startHttpServer();
    const ref = { tenantId: "acme", scheduleId: "\u2069\u202Eorders" };
    const ensureSchedule = (pipeline: string) =>
      pool.ensureSchedule({ ...ref, everyMs: 7_200_000, submit: { pipeline } });
    await ensureSchedule("old");
    await pool.setState({ tenantId: "acme", instance: "shop", name: "cursor", value: "\u001B[1ma\r\n\tb\0" });
    const { page, getButton, expectRows, dialog } = await openSection(http, "schedules");
    await page.getByRole("button", { name: "Run now" }).press("Enter");
    await dialog.getByText(String.raw`\u2069\u202eorders of tenant acme`).waitFor();
    await ensureSchedule("new");
    await getButton("Submit work").press("Enter");
    await page.getByText("Nothing was submitted: the schedule has changed").waitFor();
    expect((await pool.executions()).entries).toEqual([]);

    await page.goto(`${http.url}/#pool=etl&section=state&tenantId=acme&instance=shop`);
    await expectRows("State", 1).toEqual([["\\u001b[1ma\n\tb\\u0000"]]);
  });

  test("on a phone, a schedule is run, paused and removed, and state is repaired", async () => {
    const { http, pool, addMember } = await startHttpServer();
    const ref = { tenantId: "acme", instance: MARKUP };
    const submit = { pipeline: "sync", input: { page: 1 }, instance: MARKUP, delayMs: 60_000 };
    await pool.ensureSchedule({ tenantId: "acme", scheduleId: MARKUP, everyMs: 7_200_000, submit });
    await pool.setState({ ...ref, name: "cursor", value: MARKUP });
    const { page, getPanel, expectRows, runAction, dialog, expectNoOverflow } = await openSection(
      http,
      "schedules",
      PHONE,
    );
    await expectRows("Schedules", 2, 4).toEqual([["every 2 h", "never"]]);
    await expectNoOverflow();
    await runAction(`Pause schedule ${MARKUP}`, "Pause");
    await expectRows("Schedules", 3).toEqual([["paused"]]);
    await runAction(`Run now ${MARKUP}`, "Submit");
    await page.getByText("The work is submitted.").waitFor();
    const [execution, ...others] = (await pool.executions()).entries;
    expect([await pool.execution(execution!), ...others]).toMatchObject([{ status: "queued", input: { page: 1 } }]);
    await page.goBack();
    await runAction(`Remove ${MARKUP}`, "Remove");
    await getPanel("Schedules").getByText("No tenant has a schedule.").waitFor();

    await addMember({ work: ({ signal }) => waitForAbort(signal) });
    await page.getByRole("link", { name: "State", exact: true }).press("Enter");
    await getPanel("Instances with state").getByText("owned by").waitFor();
    await page.getByRole("link", { name: MARKUP }).press("Enter");
    await expectRows("State", 0, 1).toEqual([["cursor", MARKUP]]);
    await expectNoOverflow();
    await runAction(`Pause instance ${MARKUP}`, "Pause");
    await getPanel("State").getByText("paused", { exact: true }).waitFor();
    await runAction("Edit cursor", "Write", { Value: "a\nb" });
    await dialog.getByText("its owner would overwrite this value").waitFor();
    await pool.interrupt(execution!);
    await pool.result(execution!);
    await dialog.getByRole("button", { name: "Write" }).press("Enter");
    await expectRows("State", 1).toEqual([["a\nb"]]);
    await runAction("Add a value", "Write", { Name: "empty" });
    await expectRows("State", 0).toEqual([["cursor"], ["empty"]]);
    await runAction("Delete cursor", "Delete");
    await expectRows("State", 0).toEqual([["empty"]]);
    expect(await pool.state(ref)).toEqual([{ name: "empty", value: "" }]);
  });

  test("the charts keep their counts through a failover, and System shows the new leader", async () => {
    const { http: leader, pool, addMember, addController } = await startHttpServer();
    const standby = await addController({}, "--port", "0");
    await addMember({ work: ({ input }) => (input ? Promise.reject(new Error("no")) : "done") });
    const runWork = async (input: number) =>
      pool.result(await pool.submit({ tenantId: "acme", pipeline: "sync", input }));
    for (const input of [0, 0, 1]) await runWork(input);
    const { page, getPanel, expectRows } = await openSection(standby, "activity", { colorScheme: "light" });
    await page.getByRole("img", { name: "Submitted: 3. Completed: 2." }).waitFor();
    const countPixels = (color: string) =>
      page
        .locator("canvas")
        .first()
        .evaluate((canvas: any, expected) => {
          // A copy, because Chromium logs a warning about repeated reads of one canvas.
          const context = canvas.cloneNode().getContext("2d");
          context.drawImage(canvas, 0, 0);
          const { data } = context.getImageData(0, 0, canvas.width, canvas.height);
          return data.filter((_: number, at: number) => at % 4 === 0 && data.subarray(at, at + 3).join() === expected)
            .length;
        }, color);
    const getCompletedColor = () =>
      page
        .locator(".swatch")
        .nth(1)
        .evaluate((swatch: any) => swatch.computedStyleMap().get("background-color").toString().match(/\d+/g).join());
    const lightColor = await getCompletedColor();
    await expect.poll(() => countPixels(lightColor)).toBeGreaterThan(50);
    // Without updates, only the change of theme can redraw the chart.
    await page.getByRole("button", { name: "Live" }).click();
    await page.getByRole("button", { name: "Use the dark theme" }).click();
    await expect.poll(async () => countPixels(await getCompletedColor())).toBeGreaterThan(50);
    await expect.poll(() => countPixels(lightColor)).toBe(0);
    await page.getByRole("button", { name: "Updates paused" }).click();

    await leader.process.kill();
    await runWork(0);
    await page.getByRole("button", { name: "Last day" }).press("Enter");
    await page.getByRole("img", { name: "per 15 min. Submitted: 4. Completed: 3." }).waitFor();
    await page.getByRole("button", { name: "Table" }).press("Enter");
    // Only the periods since the pool's creation have rows, and neither the first nor the current one is complete.
    await expectRows("Activity", 0).toSatisfy(
      (rows: string[][]) => rows.length > 0 && rows.every(([period]) => /only .* of it/.test(period!)),
    );

    await pool.configure({ retentionMs: 90 * 86_400_000 });
    await pool.eraseTenant({ tenantId: MARKUP });
    await page.getByRole("link", { name: "System" }).press("Enter");
    await expectRows("Erasures", 0, 1).toEqual([[MARKUP, "erased"]]);
    await getPanel("Retention").getByText("90 d").first().waitFor();
    await getPanel("Projection lag").getByText("up to date").first().waitFor();
    await expectRows("Controllers", 0, 2).toEqual([
      [`${(await pool.info()).controllerId}leader of this pool`, "ready"],
    ]);
  });
});
