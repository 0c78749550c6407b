// Each commit's facts are one Zstandard frame.
import { constants, zstdCompressSync, zstdDecompressSync } from "node:zlib";

/** Part of the stored format, so it never changes. A small commit has too little repetition to compress without it. */
const DICTIONARY = Buffer.from(
  '"StateWritten""ProgressReported""ScheduleTicked""ExecutionAdmitted""MemberRegistered","instance","sequence"' +
    ',"isDeleted",false,"dedupeKey","poolKey","delayMs","traceparent"],"00-","reason","failed","scheduled"]' +
    '[["ExecutionQueued","tenantId","executionId","pipeline","executionClass","status"],17,"",' +
    '{"subject":"leasehold.v1..tenant..admin","name":""},null,"",1,"queued",' +
    '["LeaseReleased","tenantId","executionId","memberId","token","pipeline","attempt","outcome","status","waitedMs",' +
    '"heldMs","workMs"],17,"",{"subject":"leasehold.v1..member."},null,"",1,"completed","completed",0,1,0,' +
    '["LeaseGranted","tenantId","executionId","memberId","token","pipeline","attempt","ttlMs"],0,"",' +
    '{"subject":"controller"},null,"",17000,"",1,900000]',
);

/** Bounds the memory that a corrupt row can claim. It is far above `MAX_COMMIT_BYTES`, which no store enforces. */
const MAX_FACTS_BYTES = 256 * 1024 * 1024;

export function compressFacts(facts: string): Uint8Array {
  const bytes = Buffer.from(facts);
  return zstdCompressSync(bytes, {
    dictionary: DICTIONARY,
    params: { [constants.ZSTD_c_compressionLevel]: 1 },
    pledgedSrcSize: bytes.length,
    chunkSize: Math.max(256, bytes.length >> 2),
  });
}

/** The frame's `Frame_Content_Size` (RFC 8878, section 3.1.1.1). It is arbitrary for a corrupt frame. */
export function readContentSize(frame: Uint8Array): number {
  const descriptor = frame[4] ?? 0;
  const offset = descriptor & 0x20 ? 5 : 6;
  const field = frame.subarray(offset, offset + (1 << (descriptor >> 6)));
  return field.reduceRight((size, byte) => 256 * size + byte, 0) + (field.length === 2 ? 256 : 0);
}

/** Undefined unless every frame is intact. A call costs about 20 µs, and each further small frame in it about 1 µs. */
export function decompressFacts(frames: readonly Uint8Array[]): string[] | undefined {
  const sizes = frames.map(readContentSize);
  const totalSize = sizes.reduce((sum, size) => sum + size, 0);
  if (totalSize > MAX_FACTS_BYTES || sizes.includes(0)) return undefined;
  let output: Buffer;
  try {
    // If the output fits into one chunk, Zstandard writes it directly, and allocates no window.
    const chunkSize = Math.max(constants.Z_MIN_CHUNK, totalSize + 1);
    output = zstdDecompressSync(Buffer.concat(frames), {
      dictionary: DICTIONARY,
      maxOutputLength: chunkSize,
      chunkSize,
    });
  } catch {
    return undefined;
  }
  let end = 0;
  return output.length === totalSize ? sizes.map((size) => output.toString(undefined, end, (end += size))) : undefined;
}
