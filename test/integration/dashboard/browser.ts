// Drives a real Chromium, if one is installed.
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";
import type { BrowserContextOptions } from "playwright-core";
import { expect, onTestFinished } from "vitest";
import { shareInFile } from "../../support/file-scope.ts";

const EXECUTABLE_NAMES = ["chromium", "chromium-browser", "google-chrome"];
const MACOS_PATH = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome";
const OFFLINE_FLAGS = [
  "--disable-quic",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
];

const pathCandidates = (process.env.PATH ?? "")
  .split(delimiter)
  .flatMap((dir) => EXECUTABLE_NAMES.map((name) => join(dir, name)));
const executablePath =
  process.env.LEASEHOLD_TEST_BROWSER || [...pathCandidates, MACOS_PATH].find((path) => existsSync(path));

export const isBrowserMissing = executablePath === undefined;
if (isBrowserMissing) {
  process.stderr.write(
    "SKIPPED: the dashboard's browser tests. Install Chromium, or set LEASEHOLD_TEST_BROWSER to its path.\n",
  );
}

const getBrowser = shareInFile(
  () => chromium.launch({ executablePath, args: ["--disable-gpu", ...OFFLINE_FLAGS] }),
  async (browser) => (await browser).close(),
);

/** The test fails if the page throws, violates its content security policy, or sends a request to another origin. */
export async function openPage(url: string, options: BrowserContextOptions = {}) {
  const browser = await getBrowser();
  const page = await browser.newPage({ viewport: { width: 1440, height: 1400 }, reducedMotion: "reduce", ...options });
  const violations: string[] = [];
  page.on("pageerror", (error) => violations.push(error.message));
  page.on(
    "console",
    (message) => message.text().startsWith("Failed to load resource") || violations.push(message.text()),
  );
  page.on(
    "request",
    (request) => request.url().startsWith(`${new URL(url).origin}/`) || violations.push(request.url()),
  );
  onTestFinished(async () => {
    await page.close();
    expect(violations).toEqual([]);
  });
  page.setDefaultTimeout(45_000);
  await page.goto(url);

  const getPanel = (name: string) => page.getByRole("region", { name, exact: true });
  return {
    page,
    getPanel,
    getButton: (name: string) => page.getByRole("button", { name, exact: true }),
    getLink: (name: string) => page.getByRole("link", { name, exact: true }),
    openSection: (name: string) => page.getByRole("navigation").getByRole("link", { name }).click(),
    drawer: page.getByRole("complementary"),
    /** Polls the text content of `columns` in the table of the panel `name`. */
    expectRows: (name: string, ...columns: number[]) =>
      expect.poll(
        () =>
          getPanel(name)
            .locator("tbody tr")
            .evaluateAll(
              (rows, indexes) => rows.map((row: any) => indexes.map((column) => row.cells[column].textContent)),
              columns,
            ),
        { interval: 100 },
      ),
  };
}
