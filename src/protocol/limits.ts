// Every limit, with its reason.
const KIB = 1024;

/** A pool name is used unescaped in subjects and file names. */
export const POOL_NAME = /^[A-Za-z0-9_-]{1,128}$/;
/** Encoded, an id takes up to three times this, and a subject with its reply subject must fit NATS's 4096-byte line. */
export const MAX_ID_BYTES = 256;

/** One input, output, state value or `commit`, as JSON. Half of NATS's default `max_payload`, so it always fits. */
export const MAX_CONTENT_BYTES = 512 * KIB;
/** Submissions and state changes in one `commit`. This many events fit one append together with `MAX_CONTENT_BYTES`. */
export const MAX_COMMIT_ENTRIES = 256;
/** Deeper values overflow the stacks of common JSON libraries. */
export const MAX_CONTENT_DEPTH = 64;
/** For an error's message, and for its stack. The SDK truncates longer ones. */
export const MAX_ERROR_CHARS = 8 * KIB;
export const MAX_REASON_CHARS = 1 * KIB;
/** Like its pipelines, a process's labels are listed once for each of its slots. */
export const MAX_LABELS = 32;
export const MAX_LABEL_CHARS = 256;
/** A process's advertised pipelines are listed once for each of its slots. */
export const MAX_PIPELINES_BYTES = 128 * KIB;

/** KurrentDB accepts 1 MiB in one append. */
export const MAX_COMMIT_BYTES = 900 * KIB;
/** Leaves space for the reply envelope below NATS's default `max_payload`. */
export const MAX_PAGE_BYTES = 768 * KIB;
export const DEFAULT_PAGE_ENTRIES = 100;
export const MAX_PAGE_ENTRIES = 10_000;
/** These keep the reply to `rotation` within one message, even with the longest ids. */
export const ROTATION_LIMITS = { poolKeys: 100, rings: 50, pipelines: 3, inRing: 24, blocked: 8, executions: 5 };
/** A scan that finds too few matches in this time ends its page where it is, even without an entry. */
export const MAX_PAGE_SCAN_MS = 5_000;
/** A rejection for each request must fit one reply. */
export const MAX_REQUESTS_PER_MESSAGE = 512;
/** The executions that one `results` request waits for. After each reply the client resends the remaining ids. */
export const MAX_AWAITED_RESULTS = 64;
/** The longest wait of a long poll. */
export const MAX_WAIT_MS = 30_000;

/** The total size of pending requests in all of a controller's pools. A small heap lowers it. */
export const MAX_BACKLOG_BYTES = 128 * KIB * KIB;

/** For each tenant. Pauses also count toward its share of the controller's memory. */
export const MAX_PAUSED_INSTANCES = 10_000;
/** A tenant's settings are one entry of a page. */
export const MAX_TENANT_POOL_KEYS = 256;

/** A registration and a heartbeat can list every slot. */
export const MAX_SLOTS = 1_024;
/** Executions in one batch. */
export const MAX_BATCH_SIZE = 1_024;
/** A batch's grant is one message, and fits a heartbeat response. */
export const MAX_BATCH_BYTES = 256 * KIB;
/** `slots` times `maxBatchSize`. A heartbeat lists each token. */
export const MAX_LEASES_PER_MEMBER = 16_384;
/** How long a batch may keep an execution from other members before it starts. */
export const DEFAULT_MAX_BATCH_MS = 1_000;
export const MAX_BATCH_MS = 3_600_000;
/** A heartbeat lists each container's token. */
export const MAX_CONTAINERS_PER_WORKER = 20_000;
/** Unacknowledged child submissions of one lease. Further ones wait, which applies backpressure to a poller. */
export const CHILD_SUBMISSION_WINDOW = 16;
/** The runs that may attach one unfinished execution as a child. Its outcome resumes all of them in one step. */
export const MAX_ATTACHED_PARENTS = 4_096;
/** Waits in a row without a new child. Each ends immediately, so a further one is taken for an endless loop. */
export const MAX_REPEATED_WAITS = 10;
/** From a run's first child to its first wait. After it, retention treats the run as a poller, which needs no results. */
export const MAX_FIRST_WAIT_DELAY_MS = 3_600_000;

/** A hundred years, which keeps every deadline a valid date. */
export const MAX_DURATION_MS = 100 * 365 * 24 * 3_600_000;
/** Below this, ordinary scheduling jitter would cause false timeouts. */
export const MIN_MEMBER_TIMEOUT_MS = 100;
/** Every tick that submits is two events. */
export const MIN_SCHEDULE_INTERVAL_MS = 100;
/** A rate limit stores the time of each grant in its window. For a higher rate, shorten the window. */
export const MAX_RATE_LIMIT_GRANTS = 10_000;
/** Progress is stored with each report, and shown with each execution in a list. */
export const MAX_PROGRESS_BYTES = 8 * KIB;
/** No controller issues a token further ahead of the wall clock, and accepting one could exhaust the token range. */
export const MAX_TOKEN_LEAD_MS = 366 * 24 * 3_600_000;

export const LEADER_HEARTBEAT_MS = 500;
