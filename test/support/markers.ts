// Searches the bytes of files for marker strings.
import { execFileSync } from "node:child_process";

const SEARCH_SCRIPT = `
  const [fs, path] = [require("node:fs"), require("node:path")];
  const [directory, pattern] = process.argv.slice(1);
  const matches = {};
  for (const name of fs.globSync("**", { cwd: directory })) {
    try {
      const found = fs.readFileSync(path.join(directory, name), "latin1").match(new RegExp(pattern, "g"));
      if (found) matches[name] = [...new Set(found)].sort();
    } catch (error) {
      if (error.code !== "EISDIR" && error.code !== "ENOENT") throw error;
    }
  }
  console.log(JSON.stringify(matches));`;

/**
 * The distinct matches of `pattern` in each file under `directory` that has any. Another process reads the files,
 * because closing one in this process would release its SQLite locks.
 */
export function searchFiles(directory: string, pattern: RegExp): Record<string, string[]> {
  return JSON.parse(execFileSync(process.execPath, ["-e", SEARCH_SCRIPT, directory, pattern.source]).toString());
}

export function findFilesContaining(directory: string, text: string) {
  return Object.keys(searchFiles(directory, new RegExp(RegExp.escape(text))));
}
