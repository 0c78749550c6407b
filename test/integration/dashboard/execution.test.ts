// The drawer of one execution.
import { describe, expect, test } from "vitest";
import { isBrowserMissing } from "./browser.ts";
import { createIds, createManualWork, formatDrawerRoute, startDashboard } from "./dashboard.ts";

const MARKUP = "<img src=x onerror=alert(1)>";

describe.skipIf(isBrowserMissing)("the dashboard's execution drawer", () => {
  test("an execution is found by its id alone, also with pasted whitespace", async () => {
    const { open, submit } = await startDashboard();
    await Promise.all([submit("a", "unique"), submit("a", "shared"), submit("b", "shared"), submit("c", "padded ")]);
    const { page, getButton, drawer } = await open();
    const find = async (executionId: string) => {
      await getButton("Find").click();
      await page.getByRole("textbox", { name: "Execution" }).fill(executionId);
      await page.keyboard.press("Enter");
    };
    await find("unique \t");
    await drawer.getByText("ExecutionQueued").waitFor();
    await expect.poll(() => page.url()).toContain("storyTenantId=a");
    await find("shared");
    await expect.poll(() => drawer.locator(".matches a").allInnerTexts()).toEqual(["a", "b"]);
    await find('"padded "');
    await drawer.getByRole("link", { name: "c", exact: true }).waitFor();
    await find("absent");
    await drawer.getByText("No tenant has an execution with this id.").waitFor();
  });

  test("it has each attempt's whole error, dates, a live log and an estimate, until an erasure removes the content", async () => {
    const { open, submit, pool, addMember } = await startDashboard();
    await pool.configure({ retries: 2, retryBackoffMs: 0 });
    const { work, resolvers } = createManualWork();
    await addMember({
      async work(lease) {
        if (lease.attempt < 3 && lease.executionId === "e1") throw new Error(`${"x".repeat(200)} end ${lease.attempt}`);
        for (const message of createIds("line ", 600)) lease.log(message);
        await work(lease);
        lease.log(MARKUP, { rows: 7 });
      },
    });
    const ref = await submit("a", "e1", { input: "secret" });
    await expect.poll(() => resolvers.size).toBe(1);
    await submit("b", "e2");
    const { page, getLink, getPanel, drawer } = await open(formatDrawerRoute("b", "e2"));
    await drawer
      .getByText(/^It is number 1 of its tenant, with 0 tenants ahead\. It should start (in about|within)/)
      .waitFor();

    await getLink("e1").click();
    await getPanel("Log").getByText("line 599").waitFor();
    resolvers.get("e1")!();
    await getPanel("Log").getByText(`${MARKUP} {"rows":7}`).waitFor();
    await getPanel("Log").getByText("101 earlier lines omitted").waitFor();
    await pool.result(ref);
    await expect.poll(() => getPanel("History").locator(".steps b").count()).toBeGreaterThanOrEqual(7);
    expect(await getPanel("History").locator("pre.bad").allInnerTexts()).toEqual([
      expect.stringMatching(/x{200} end 1$/),
      expect.stringMatching(/x{200} end 2$/),
    ]);
    expect(await getPanel("History").locator("time").first().innerText()).toContain(String(new Date().getFullYear()));

    await pool.eraseTenant({ tenantId: "a" });
    await drawer.getByText("An erasure or content retention has removed").waitFor();
    await getPanel("Input").getByText("It was removed.").waitFor();
    await getPanel("Log").getByText("No line is retained.").waitFor();
    expect(await page.getByText(/secret|line 599/).count()).toBe(0);
  });

  test("the tree of children is bounded in width and in depth", async () => {
    const { open, submit, pool, addMember } = await startDashboard();
    await addMember({
      pipelines: [{ name: "p" }],
      async work(lease) {
        const depth = lease.input as number;
        const children = [{ executionId: `level${depth + 1}`, pipeline: depth < 6 ? "p" : "leaf", input: depth + 1 }];
        if (depth === 0)
          children.push(...createIds("leaf", 300).map((executionId) => ({ executionId, pipeline: "leaf", input: 0 })));
        await Promise.all(children.map((child) => lease.submit(child)));
        return lease.waitForChildren();
      },
    });
    await submit("a", "root", { input: 0 });
    await expect.poll(async () => (await pool.info()).counts.waiting).toBe(7);
    const { page, getButton, getLink, getPanel, drawer } = await open(
      `section=members&${formatDrawerRoute("a", "root")}`,
    );
    await drawer.getByText("It waits for 301 of its 301 children.").waitFor();
    for (const depth of [1, 2, 3]) await getButton(`Children of level${depth}`).click();
    await getLink("level4").waitFor();
    expect(await getButton("Children of level4").count()).toBe(0);
    expect(await getPanel("Children").locator("a.code").count()).toBe(13);
    await getLink("List all").click();
    await page.getByText("1–50 of 301").waitFor();
  });

  test("at desktop and phone width, the focus reaches no covered control and returns to the opener", async () => {
    const { open, submit } = await startDashboard();
    await submit("a", "e1");
    const { page, getLink, drawer } = await open("section=work");
    for (const viewportWidth of [1280, 390]) {
      await page.setViewportSize({ width: viewportWidth, height: 800 });
      await getLink("e1").press("Enter");
      await drawer.getByText("ExecutionQueued").waitFor();
      for (let count = 0; count < 6; count += 1) {
        await page.keyboard.press("Shift+Tab");
        const isOnTop = await page.locator(":focus").evaluate((element: any) => {
          const { x, y, width, height } = element.getBoundingClientRect();
          return element.contains(element.ownerDocument.elementFromPoint(x + width / 2, y + height / 2));
        });
        expect(isOnTop).toBe(true);
      }
      await drawer.getByRole("button", { name: "Close" }).press("Enter");
      await expect.poll(() => page.evaluate("document.activeElement.ariaLabel")).toBe("e1");
    }
  });
});
