// Rings, leases, usage, members and the past.
import { describe, expect, test } from "vitest";
import { readAllEvents } from "../../support/rig.ts";
import { isBrowserMissing } from "./browser.ts";
import { createIds, createManualWork, formatDrawerRoute, startDashboard } from "./dashboard.ts";

describe.skipIf(isBrowserMissing)("the dashboard's overview", () => {
  test("each pool key and kind of member has its ring, and work without a member is not next", async () => {
    const { open, submit, pool, addMember } = await startDashboard();
    await addMember({ pipelines: [{ name: "p" }], work: createManualWork().work });
    await submit("a", "running");
    await submit("a", "routed");
    await submit("b", "misspelt", { pipeline: "pp" });
    await submit("c", "keyed", { poolKey: "gpu" });
    const { page, getPanel, getLink, drawer, expectRows } = await open();
    const expectStatuses = () => expect.poll(() => getPanel("Work").locator("tbody .badge").allInnerTexts());
    await expectStatuses().toEqual(["leased", "next"]);
    await getPanel("Ring").getByText("Other work has no member.").waitFor();
    await getPanel("Work").getByText("2 of 4 queued or running").waitFor();

    await page.getByLabel("Kind of member").selectOption({ label: "Work without a member" });
    await expectStatuses().toEqual(["leased", "no member"]);
    expect(await page.locator(".centre").innerText()).toBe("No member takes this work");
    await getLink("misspelt").click();
    await drawer.getByText("No registered member has its pool key and takes its pipeline.").waitFor();
    await page.keyboard.press("Escape");

    await pool.configure({ scheduling: "fair-share" });
    await page.getByLabel("Pool key").selectOption("gpu");
    await expectRows("Work", 0).toEqual([["keyed"]]);
    await getPanel("Ring").getByText("1 tenant by fair share").waitFor();
    await getLink("Show the queue").focus();
    await page.keyboard.press("/");
    await page.getByRole("textbox", { name: "Tenant" }).fill("a");
    await page.keyboard.press("Enter");
    await expectRows("Work", 0).toEqual([["running"], ["routed"]]);
  });

  test("open leases are in the timeline and in usage, and an emptied page of members steps back", async () => {
    const { open, submit, addMember } = await startDashboard();
    const { work, resolvers } = createManualWork();
    await addMember({ memberId: "m", slots: 50, work, labels: { zone: "eu-1" } });
    const second = await addMember({ memberId: "n", slots: 14, work });
    await Promise.all(createIds("e", 64).map((id) => submit("a", id)));
    await expect.poll(() => resolvers.size).toBe(64);
    // No grant is within a span of 1 ms.
    const { page, getButton, getPanel, openSection, expectRows } = await open("spanMs=1");
    await expect.poll(() => page.locator(".timeline-row .bar").count()).toBe(64);
    await getPanel("Usage").getByText("64 running").waitFor();
    expect(await getPanel("Usage").locator("li b").innerText()).not.toBe("0 ms");

    await openSection("Members");
    await getPanel("Members").getByText("zone=eu-1").first().waitFor();
    await getButton("Next page").click();
    await getPanel("Members").getByText("51–64 of 64").waitFor();
    await second.close();
    await expectRows("Members", 0).toHaveLength(50);
    expect(await page.getByText("No process is registered").count()).toBe(0);

    await addMember({ memberId: "o", slots: 100, work });
    await openSection("Overview");
    await getPanel("Leases").getByText("128 of 150 members are shown.").waitFor();
  });

  test("a batch is one running lease of its member", async () => {
    const { open, submit, addMember, pool } = await startDashboard();
    await Promise.all(createIds("e", 4).map((id) => submit("a", id)));
    await addMember({ memberId: "m", maxBatchSize: 8, maxBatchMs: 10_000, work: createManualWork().work });
    await expect.poll(() => pool.members()).toMatchObject([{ maxBatchSize: 8, batchSize: 4 }]);
    const { page, getPanel, openSection, expectRows } = await open();
    await getPanel("Usage").getByText("1 running").waitFor();
    await expect.poll(() => page.locator(".bar").count()).toBe(1);
    await openSection("Members");
    await expectRows("Members", 3, 4).toEqual([["e0 and 3 more", "batches of 8 · any pipeline"]]);
  });

  test("a past time is shown as it was asked for, or the page says which time it shows", async () => {
    const { open, submit, addMember, pool } = await startDashboard();
    await addMember({ work: createManualWork().work });
    await submit("a", "e1");
    const [grant] = await readAllEvents(pool, { types: ["LeaseGranted"] });
    const time = Date.parse(grant!.at) + 1_500;
    const timezoneId = "America/New_York";
    const { page, getButton, getPanel } = await open("", { timezoneId });
    await expect.poll(() => Date.now()).toBeGreaterThan(time);
    // Half a year later, the zone has its other offset.
    await page.clock.setSystemTime(time + 182 * 86_400_000);
    await page.goto(`${page.url()}&at=${grant!.position}&time=${time}&${formatDrawerRoute("a", "e1")}`);
    await getButton("Back to now").waitFor();
    await getPanel("Usage").getByText("1.5 s").waitFor();
    await getPanel("Usage").getByText("past", { exact: true }).waitFor();
    await getPanel("Input").getByText("current", { exact: true }).waitFor();

    await page.keyboard.press("t");
    const input = page.getByLabel("In this browser’s time zone");
    expect(`${await input.inputValue()}:00`).toContain(
      new Date(time).toLocaleString("sv", { timeZone: timezoneId }).replace(" ", "T"),
    );
    await input.fill("2020-03-08T02:30");
    await getButton("Go").click();
    await page.getByText("that time does not exist in this time zone").waitFor();
    await input.fill("2020-07-01T12:00");
    await getButton("Go").click();
    await page.getByText(/^12:00:00, 1 Jul 2020 .* is before the pool’s first event\. This is the pool at/).waitFor();
  });
});
