import { globSync } from "node:fs";
import { test } from "vitest";
import { readPage, ROOT } from "../../support/markdown.ts";
import { createPostgresUrl, HAS_POSTGRES } from "../../support/postgres-server.ts";
import { runPage } from "./run-page.ts";

const POSTGRES_URL = /postgres:\/\/[^\s']+/;

test.for(globSync("docs/tasks/*.md", { cwd: ROOT }))(
  "%s runs, with the output that it shows",
  async (page, { skip }) => {
    const markdown = readPage(page);
    if (!POSTGRES_URL.test(markdown)) return runPage(markdown);
    skip(!HAS_POSTGRES, "needs PostgreSQL");
    return runPage(markdown.replace(POSTGRES_URL, await createPostgresUrl()));
  },
);

test("the README's member runs, with the output that it shows", () => {
  const quickStart = /^```js\n[^]*?(?=^## )/m.exec(readPage("README.md"))![0];
  return runPage(`\`\`\`console\n$ npx leasehold dev &\nLeasehold is ready on …\n\`\`\`\n${quickStart}`);
});
