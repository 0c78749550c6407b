import { existsSync, globSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";
import { CODE_BLOCK, readPage, ROOT } from "../../support/markdown.ts";

const PAGES = globSync(["*.md", "{docs,examples,deploy}/**/*.md"], { cwd: ROOT });

const readProse = (page: string) => readPage(page).replace(CODE_BLOCK, "");

/** As GitHub derives them from the headings. */
function listAnchors(page: string) {
  return [...readProse(page).matchAll(/^#+ (.*)/gm)].map(([, heading]) =>
    heading!
      .toLowerCase()
      .replace(/[^\p{L}\p{N} _-]/gu, "")
      .replaceAll(" ", "-"),
  );
}

function listRelativeLinks(page: string) {
  return [...readProse(page).matchAll(/\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)/g)].map(([, path, anchor]) => ({
    page,
    target: path === "" ? page : join(dirname(page), path!),
    anchor,
  }));
}

test("every relative link has an existing file and anchor", () => {
  const links = PAGES.flatMap(listRelativeLinks);
  expect(links.filter(({ anchor }) => anchor !== undefined)).not.toEqual([]);
  expect(links.filter(({ target }) => !existsSync(join(ROOT, target)))).toEqual([]);
  expect(links.filter(({ target, anchor }) => anchor !== undefined && !listAnchors(target).includes(anchor))).toEqual(
    [],
  );
});

test("the README links to every page of the manual", () => {
  const targets = listRelativeLinks("README.md").map(({ target }) => target);
  expect(PAGES.filter((page) => page.startsWith("docs/") && !targets.includes(page))).toEqual([]);
});
