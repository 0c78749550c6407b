import { readFileSync } from "node:fs";
import { join } from "node:path";
import { parseEnv } from "node:util";
import { connect } from "leasehold";
import { startWorker } from "leasehold/member";
import { describe, expect, onTestFinished, test } from "vitest";
import { startHttpServer } from "../http/http-server.ts";
import { CLI, runCli, startNode } from "../../support/processes.ts";
import { waitForAbort, readAllEvents } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { isBrowserMissing, openPage } from "./browser.ts";

const MARKUP = '<img src=x onerror="alert(1)">&amp;';
const [TENANT, EXECUTION, AHEAD, POSITION] = [1, 0, 3, 4];

describe.skipIf(isBrowserMissing)("the dashboard in Chromium", () => {
  test("it reports that its pool was deleted, and shows another only on request", async () => {
    const { http, pool, broker, dataDir } = await startHttpServer();
    const client = await connect(broker.connection);
    onTestFinished(() => client.close());
    await client.pool("other").configure();
    await client.pool("other").submit({ tenantId: "zeta", executionId: "z1", pipeline: "p" });
    await pool.submit({ tenantId: "acme", executionId: "a1", pipeline: "p" });
    const { page, expectRows } = await openPage(
      (await runCli(["dashboard", "--url", http.url, "--data", dataDir])).stdout,
    );
    await expectRows("Work", EXECUTION).toEqual([["a1"]]);
    await pool.delete();
    await page.getByText("There is no pool etl.").waitFor();
    await page.getByRole("button", { name: "Show other" }).click();
    await expectRows("Work", EXECUTION).toEqual([["z1"]]);
  });

  test("it follows a pool, acts on it after a confirmation, and shows past positions", async () => {
    const { http, pool, addMember, broker, dataDir } = await startHttpServer();
    const link = (await runCli(["dashboard", "--url", http.url, "--data", dataDir])).stdout;
    const { page, getPanel, getButton, openSection, expectRows } = await openPage(link);
    await page.getByText("Nothing is queued or running.").waitFor();

    for (const [tenantId, executionId] of [
      ["a", "a1"],
      ["a", "a2"],
      [MARKUP, "<b>"],
      ["c", "c1"],
    ] as const) {
      await pool.submit({ tenantId, executionId, pipeline: MARKUP, input: { text: MARKUP } });
    }
    const initialRows = [
      ["a", "a1", "0", "1 of 2"],
      ["a", "a2", "0", "2 of 2"],
      [MARKUP, "<b>", "1", "1 of 1"],
      ["c", "c1", "2", "1 of 1"],
    ];
    await expectRows("Work", TENANT, EXECUTION, AHEAD, POSITION).toEqual(initialRows);
    expect(await page.locator(".centre").innerText()).toBe("No member takes this work");
    const { position: initialPosition } = await pool.info();

    await addMember({
      memberId: "m",
      async work({ tenantId, attempt, signal }) {
        if (tenantId === MARKUP && attempt === 1) throw new Error(MARKUP);
        await waitForAbort(signal);
        signal.throwIfAborted();
      },
    });
    const worker = await startWorker({
      ...broker.connection,
      pool: "etl",
      workerId: "w",
      run: ({ signal }) => waitForAbort(signal),
    });
    onTestFinished(() => worker.close());
    await pool.ensureContainer({ tenantId: "c", containerId: MARKUP });
    await openSection("Members");
    await expectRows("Containers", 0, 2, 3).toEqual([[MARKUP, "assigned", "w"]]);
    await openSection("Overview");
    await expectRows("Work", EXECUTION, AHEAD).toEqual([
      ["a1", ""],
      ["<b>", "0"],
      ["c1", "1"],
      ["a2", "2"],
    ]);
    expect(await page.locator(".centre").getAttribute("data-next")).toBe(MARKUP);
    expect(await page.locator(".centre .note").innerText()).toBe("Next turn");

    // Keyboard only. The confirmation dialog focuses "Back", so a second Enter dismisses it.
    await getButton("Cancel a2").press("Enter");
    await page.getByRole("dialog").waitFor();
    await page.keyboard.press("Enter");
    await page.getByRole("dialog").waitFor({ state: "detached" });
    expect((await pool.execution({ tenantId: "a", executionId: "a2" })).status).toBe("queued");
    await page.keyboard.press("Enter");
    await page.getByRole("dialog").waitFor();
    for (const key of ["Tab", "Enter"]) await page.keyboard.press(key);
    await page.getByText("The execution was cancelled.").waitFor();
    await expectRows("Work", EXECUTION).toEqual([["a1"], ["<b>"], ["c1"]]);
    expect(await page.evaluate("document.activeElement.querySelector('h2').textContent")).toBe("Work");

    await getButton("Interrupt a1").click();
    await getButton("Interrupt execution").click();
    await page.getByText("The interrupt was requested.").waitFor();
    await openSection("Members");
    await expectRows("Members", 0, 3).toEqual([
      ["m", "c1"],
      ["w", "1 container"],
    ]);
    await openSection("Overview");
    const bars = page.locator(".bar");
    await bars.first().waitFor();
    expect(
      await bars.evaluateAll((elements) => elements.map((bar: any) => bar.title.replace(/ after .*/, ""))),
    ).toEqual(["a / a1: cancelled", `${MARKUP} / <b>: failed`, "c / c1: running"]);
    expect(
      new Set(await bars.evaluateAll((elements) => elements.map((bar: any) => /tenant-\d/.exec(bar.className)![0])))
        .size,
    ).toBe(3);
    await expect
      .poll(() =>
        getPanel("Usage")
          .getByText(/^1 ended/)
          .count(),
      )
      .toBe(2);

    await bars.last().press("ArrowLeft");
    await page.keyboard.press("Enter");
    const historyPanel = page.getByRole("complementary");
    await expect
      .poll(() => historyPanel.locator(".steps b").allInnerTexts())
      .toEqual(["ExecutionQueued", "LeaseGranted", "LeaseReleased"]);
    expect(await historyPanel.locator("pre.bad").first().innerText()).toContain(MARKUP);
    await historyPanel.getByText('"text":').waitFor();
    expect(await page.locator("img").count()).toBe(1);
    await getButton("Retry <b>").click();
    await getButton("Retry execution").click();
    await historyPanel.getByText("ExecutionRetried").waitFor();
    await openSection("Members");
    await getButton("Drain m").click();
    await page.getByLabel("Reason").fill("old build");
    await getButton("Drain member").click();
    await expectRows("Members", 1).toContainEqual(["drainingold build"]);
    const actionEvents = await readAllEvents(pool, {
      types: ["ExecutionCancelled", "InterruptRequested", "ExecutionRetried", "MemberDrainRequested"],
    });
    expect(actionEvents.map(({ actor }) => actor.name)).toEqual(Array(4).fill("dashboard"));

    await page.goBack();
    await page.getByRole("slider").fill(String(initialPosition));
    await expectRows("Work", TENANT, EXECUTION, AHEAD, POSITION).toEqual(initialRows);
    await expect.poll(() => historyPanel.locator(".steps b").allInnerTexts()).toEqual(["ExecutionQueued"]);
    await getPanel("Usage").getByText("No tenant has held a member in this time.").waitFor();
    await expect.poll(() => page.locator(".bar, .act").count()).toBe(0);
    await openSection("Members");
    await page.getByText("No process is registered").waitFor();
    await page.getByText("There are no containers.").waitFor();
    await openSection("Overview");
    await page.getByRole("slider").press("ArrowLeft");
    await expect.poll(() => page.url()).toContain(`at=${initialPosition - 1}`);
    await page.reload();
    await expectRows("Work", EXECUTION).toEqual([["a1"], ["a2"], ["<b>"]]);
    await page.keyboard.press("l");
    await openSection("Members");
    await expectRows("Members", 0).toEqual([["m"], ["w"]]);

    await broker.kill();
    await page.getByRole("alert").getByText("This is not up to date").waitFor();
    await broker.start();
    await page.getByRole("alert").waitFor({ state: "detached" });
  });

  test("`dev` prints a link that signs in, and a deep queue renders a bounded number of elements", async () => {
    const dataDir = createTempDir();
    const dev = startNode([CLI, "dev", "--data", dataDir]);
    const [link] = /http:\S+/.exec(await dev.waitForLine(/Dashboard/))!;
    const env = parseEnv(readFileSync(join(dataDir, "env"), "utf8")) as Record<string, string>;
    expect(link.split("/#")[0]).toBe(env.LEASEHOLD_HTTP_URL);
    const { page, openSection, expectRows } = await openPage(link, { colorScheme: "dark" });
    await page.getByText("There is no pool yet.").waitFor();
    expect(page.url()).not.toContain("token");

    const client = await connect({ servers: env.LEASEHOLD_NATS_URL, token: env.LEASEHOLD_NATS_TOKEN });
    onTestFinished(() => client.close());
    const pool = client.pool("etl");
    await pool.configure();
    await Promise.all(
      Array.from({ length: 5_000 }, (_, index) =>
        pool.submit({ tenantId: `t${index % 40}`, executionId: `e${index}`, pipeline: "p" }),
      ),
    );
    await page.locator("[data-count=Queued]", { hasText: "5,000" }).waitFor();
    expect(await page.locator("*").count()).toBeLessThan(1_000);
    await page.keyboard.press("/");
    await page.getByRole("textbox", { name: "Tenant" }).fill("t39");
    await page.keyboard.press("Enter");
    await page.getByRole("button", { name: "Next page" }).click();
    await expectRows("Work", AHEAD, POSITION).toEqual(
      Array.from({ length: 50 }, (_, index) => ["39", String(index + 51)]),
    );

    const getBackgroundColor = () => page.evaluate("getComputedStyle(document.documentElement).backgroundColor");
    const darkColor = await getBackgroundColor();
    await page.getByRole("button", { name: "Use the light theme" }).click();
    await expect.poll(getBackgroundColor).not.toBe(darkColor);

    await openSection("Overview");
    await page.getByRole("button", { name: "Sign out" }).click();
    for (const [token, expectedText] of [
      ["wrong", "Not signed in"],
      [env.LEASEHOLD_HTTP_TOKEN!, "40 tenants taking turns"],
    ] as const) {
      await page.getByLabel("Token").fill(token);
      await page.keyboard.press("Enter");
      await page.getByText(expectedText).waitFor();
    }
    expect(await dev.kill("SIGTERM")).toBe(0);
    expect([...dev.stdout, ...dev.stderr].join()).not.toContain(env.LEASEHOLD_HTTP_TOKEN);
  });
});
