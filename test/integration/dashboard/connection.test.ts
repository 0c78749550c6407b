// Signing in, addresses, and what the page says when its controller is slow, gone or behind a proxy.
import { once } from "node:events";
import { createServer, request } from "node:http";
import type { AddressInfo } from "node:net";
import { describe, expect, onTestFinished, test } from "vitest";
import { isBrowserMissing, openPage } from "./browser.ts";
import { formatDrawerRoute, startDashboard } from "./dashboard.ts";

/** Serves `getTarget()` under `/ops/leasehold/` and nothing else. */
async function startProxy(getTarget: () => string): Promise<string> {
  const prefix = "/ops/leasehold";
  const proxy = createServer((incoming, response) => {
    const { url, method, headers } = incoming;
    if (!url!.startsWith(`${prefix}/`)) return void response.writeHead(404).end();
    const outgoing = request(getTarget() + url!.slice(prefix.length), { method, headers }, (upstream) => {
      upstream.on("error", () => response.destroy()).pipe(response.writeHead(upstream.statusCode!, upstream.headers));
    });
    incoming.pipe(
      outgoing.on("error", () => (response.headersSent ? response.destroy() : response.writeHead(502).end())),
    );
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => proxy.close().closeAllConnections());
  return `http://127.0.0.1:${(proxy.address() as AddressInfo).port}${prefix}/`;
}

describe.skipIf(isBrowserMissing)("the dashboard's connection", () => {
  test("a frozen controller makes the page stale, and an action pending or unconfirmed", async () => {
    const { http, open, submit } = await startDashboard();
    await submit("a", "e1");
    await submit("a", "e2");
    const { page, getButton, getPanel } = await open();
    await getButton("Cancel e1").click();
    await getButton("Live").waitFor();

    process.kill(http.process.pid, "SIGSTOP");
    try {
      await getButton("Cancel execution").click();
      await page.getByRole("dialog").getByText("Waiting for the controller…").waitFor();
      await getButton("No response").waitFor();
      await page.getByRole("alert").getByText("This is not up to date since").waitFor();
      await getPanel("Work").getByText("stale since").waitFor();
    } finally {
      process.kill(http.process.pid, "SIGCONT");
    }
    await page.getByText(/The execution was cancelled\.|may still take effect/).waitFor();
    await page.keyboard.press("Escape");
    await getButton("Live").waitFor();

    await page.route("**/cancel", (route) => route.abort());
    await getButton("Cancel e2").click();
    await getButton("Cancel execution").click();
    await page.getByRole("dialog").getByText("The request may still take effect.").waitFor();
  });

  test("behind a proxy with a path prefix, it follows a failover and acts through the new leader", async () => {
    const { http, pool, addController, submit } = await startDashboard();
    await submit("a", "e1");
    const standby = await addController({}, "--port", "0");
    let target = http.url;
    const url = await startProxy(() => target);
    const { page, getButton, getLink, drawer, expectRows } = await openPage(`${url}#token=${http.token}`);
    await expectRows("Work", 0).toEqual([["e1"]]);

    await http.process.kill("SIGKILL");
    await getButton("No response").waitFor();
    target = standby.url;
    await submit("a", "e2");
    await expectRows("Work", 0).toEqual([["e1"], ["e2"]]);
    await getButton("Live").waitFor();
    await getLink("e1").click();
    await drawer.getByRole("button", { name: "Cancel e1" }).click();
    await getButton("Cancel execution").click();
    await drawer.getByText("ExecutionCancelled").waitFor();
    expect((await pool.execution({ tenantId: "a", executionId: "e1" })).status).toBe("cancelled");
    expect(page.url()).toContain(`${url}#pool=etl`);
  });

  test("a shared address survives the sign-in, a reload and Back, and only an operator's token opens it", async () => {
    const { http, submit } = await startDashboard();
    await submit("a", "e1");
    const address = `${http.url}/#pool=etl&section=work&tenantId=a`;
    const { page, getLink, openSection, getPanel, drawer, expectRows } = await openPage(address);
    for (const fields of [{ tenantId: "a" }, { tenantId: "a", scope: "read" }, { scope: "metrics" }]) {
      await page.reload();
      await page.getByLabel("Token").fill((await http.post("/v1/tokens", fields)).body.token);
      await page.keyboard.press("Enter");
      await page.getByText(/Not signed in: .*(operator's token|only \/metrics)/).waitFor();
      expect(await page.getByText("e1").count()).toBe(0);
    }

    await page.goto(`${http.url}/#token=${http.token}`);
    await expectRows("Work", 0).toEqual([["e1"]]);
    expect(page.url()).toBe(address);
    await getLink("e1").click();
    expect(page.url()).toBe(`${address}&${formatDrawerRoute("a", "e1")}`);
    await openSection("Members");
    await page.reload();
    await getPanel("Members").waitFor();
    await page.goBack();
    await drawer.waitFor();
    await page.goBack();
    await drawer.waitFor({ state: "detached" });
    expect(page.url()).toBe(address);

    // A link that opens in a new tab is a new document without a route.
    await page.getByRole("button", { name: "Sign out" }).click();
    await page.getByLabel("Token").waitFor();
    await page.goto("about:blank");
    await page.goto(`${http.url}/#token=${http.token}`);
    await expect.poll(() => page.url()).toBe(address);

    await page.goto(`${http.url}/#pool=unknown`);
    await page.getByText("There is no pool unknown.").waitFor();
  });

  test("pausing keeps every panel as it was, also when an execution is opened", async () => {
    const { open, submit } = await startDashboard();
    await submit("a", "e1");
    const { page, getButton, getLink, getPanel, drawer, expectRows } = await open();
    await expectRows("Work", 0).toEqual([["e1"]]);
    await getButton("Live").click();
    await getPanel("Work").getByText("as of").waitFor();
    await submit("b", "e2");
    await getLink("e1").click();
    await drawer.getByText("ExecutionQueued").waitFor();
    await expectRows("Work", 0).toEqual([["e1"]]);
    expect(await page.locator("[data-count=Queued]").innerText()).toBe("1");
    await getButton("Updates paused").click();
    await expectRows("Work", 0).toEqual([["e1"], ["e2"]]);
  });

  test("a part of an execution that cannot be loaded or refreshed says so, and recovers", async () => {
    const { open, submit, pool } = await startDashboard();
    const ref = await submit("a", "e1", { input: "the input" });
    const { page, getLink, getPanel } = await open();
    await page.route(/\/input\?/, (route) => route.fulfill({ status: 503, json: { error: { message: "no leader" } } }));
    await getLink("e1").click();
    await getPanel("Input").getByText("Could not load this: no leader").waitFor();
    await getPanel("History").getByText("ExecutionQueued").waitFor();
    await page.route(/\/story\?/, (route) => route.abort());
    await pool.cancel(ref);
    await getPanel("History").getByText("the controller does not respond").waitFor();
    await page.unrouteAll();
    await getPanel("Input").getByText("the input").waitFor();
    await getPanel("History").getByText("ExecutionCancelled").waitFor();
  });
});
