// Resources that the tests of one file share.
const teardowns: (() => Promise<unknown>)[] = [];

/** Returns a function that calls `create` at most once for each test file. `destroy` runs after the file's last test. */
export function shareInFile<Resource>(create: () => Resource, destroy: (resource: Resource) => Promise<unknown>) {
  let resource: Resource | undefined;
  return () => {
    if (resource !== undefined) return resource;
    const created = (resource = create());
    teardowns.push(() => ((resource = undefined), destroy(created)));
    return created;
  };
}

export async function runFileTeardowns() {
  await Promise.all(teardowns.splice(0).map((teardown) => teardown()));
}
