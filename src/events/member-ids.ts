/** The member ids of a process's slots, as used in events. */
export function listMemberIds(processId: string, slots: number): string[] {
  return slots === 1 ? [processId] : Array.from({ length: slots }, (_, index) => `${processId}#${index + 1}`);
}
