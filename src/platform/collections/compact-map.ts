/** A map for the case that one entry is usual and the map is short-lived. It allocates a `Map` only for a second entry. */
export class CompactMap<Value extends object> {
  #singleKey: string | undefined;
  #singleValue: Value | undefined;
  #map: Map<string, Value> | undefined;

  get size(): number {
    return this.#map?.size ?? (this.#singleValue === undefined ? 0 : 1);
  }

  get(key: string): Value | undefined {
    return this.#singleKey === key ? this.#singleValue : this.#map?.get(key);
  }

  values(): Iterable<Value> {
    return this.#map?.values() ?? (this.#singleValue === undefined ? [] : [this.#singleValue]);
  }

  /** `key` must be absent. */
  add(key: string, value: Value): void {
    if (this.#singleValue !== undefined) {
      this.#map = new Map([[this.#singleKey!, this.#singleValue]]);
      this.#singleKey = this.#singleValue = undefined;
    }
    if (this.#map !== undefined) return void this.#map.set(key, value);
    this.#singleKey = key;
    this.#singleValue = value;
  }

  /** `key` must be present. */
  delete(key: string): void {
    this.#singleKey = this.#singleValue = undefined;
    this.#map?.delete(key);
  }
}
