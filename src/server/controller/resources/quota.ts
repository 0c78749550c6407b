/** Trusted owners may exceed the limit by this factor, so that tenants cannot starve them. */
const TRUSTED_RATIO = 1.5;

/**
 * A byte budget shared by several owners. An owner is admitted while it holds less than the free remainder, so the
 * largest is rejected first, a single one gets half, and some space always remains for a new one.
 */
export class Quota {
  readonly #limitBytes: number;
  readonly #parent: Quota | undefined;
  readonly #byOwner = new Map<string, number>();
  #totalBytes = 0;
  #isClosed = false;

  constructor(limitBytes: number, parent?: Quota) {
    this.#limitBytes = limitBytes;
    this.#parent = parent;
  }

  /** Returns a child quota whose bytes `close` releases all at once. */
  openScope(): Quota {
    return new Quota(this.#limitBytes, this);
  }

  admits(owner: string, isTrusted = false): boolean {
    if (this.#parent !== undefined) return this.#parent.admits(owner, isTrusted);
    const freeBytes = (isTrusted ? TRUSTED_RATIO : 1) * this.#limitBytes - this.#totalBytes;
    return (this.#byOwner.get(owner) ?? 0) < freeBytes;
  }

  /** A negative `bytes` releases bytes. */
  add(owner: string, bytes: number): void {
    if (this.#isClosed) return;
    const ownerBytes = (this.#byOwner.get(owner) ?? 0) + bytes;
    if (ownerBytes === 0) this.#byOwner.delete(owner);
    else this.#byOwner.set(owner, ownerBytes);
    this.#totalBytes += bytes;
    this.#parent?.add(owner, bytes);
  }

  /** Releases all of a scope's bytes, and ignores later calls of `add`. */
  close(): void {
    for (const [owner, bytes] of this.#byOwner) this.add(owner, -bytes);
    this.#isClosed = true;
  }
}
