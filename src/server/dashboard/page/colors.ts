const COLOR_COUNT = 10;
const MAX_CACHED_COLORS = 10_000;
const colors = new Map<string, number>();

/** Colors are assigned in order of appearance. With a hash, two of three tenants would often share one. */
export function getColorClass(tenantId: string): string {
  if (!colors.has(tenantId)) {
    if (colors.size === MAX_CACHED_COLORS) colors.clear();
    colors.set(tenantId, colors.size % COLOR_COUNT);
  }
  return `tenant-${colors.get(tenantId)}`;
}
