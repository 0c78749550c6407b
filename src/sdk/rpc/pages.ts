import { MAX_PAGE_ENTRIES } from "../../protocol/limits.ts";
import type { Page } from "../../protocol/results.ts";

type FetchPage<Entry> = (paging: { limit: number; after: string | null }) => Promise<Page<Entry>>;

export async function* iteratePages<Entry>(
  fetchPage: FetchPage<Entry>,
  limit = MAX_PAGE_ENTRIES,
): AsyncGenerator<Entry[]> {
  let after: string | null = null;
  do {
    const { entries, next }: Page<Entry> = await fetchPage({ limit, after });
    yield entries;
    after = next;
  } while (after !== null);
}

export async function collectPages<Entry>(fetchPage: FetchPage<Entry>): Promise<Entry[]> {
  return (await Array.fromAsync(iteratePages(fetchPage))).flat();
}
