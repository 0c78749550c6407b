/** The password of a URL, before its host or as a parameter. */
const URL_PASSWORD = /(?<=:\/\/[^:/?]*:).*(?=@)|(?<=[?&](?:ssl)?password=)[^&]+/g;

/** Every user of a machine can list its command lines, so one that has a URL with a password is overwritten. */
export function hidePasswordsInTitle(args: readonly string[]): void {
  const redacted = args.map((arg) => arg.replace(URL_PASSWORD, "***"));
  if (redacted.some((arg, index) => arg !== args[index])) process.title = ["leasehold", ...redacted].join(" ");
}
