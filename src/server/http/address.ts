// The default HTTP address. The CLI imports this without loading the server.
export const DEFAULT_HOST = "127.0.0.1";
export const DEFAULT_PORT = 8470;

export interface Address {
  readonly host?: string | undefined;
  /** Default: `DEFAULT_PORT`, or a free port if that is in use. */
  readonly port?: number | undefined;
}
