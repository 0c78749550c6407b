// The sections, in the order of the navigation. The first is the default.
import type { ComponentType } from "preact";
import { ActivitySection } from "./activity.tsx";
import { StateSection } from "./instances.tsx";
import { Members } from "./members.tsx";
import { Overview } from "./overview.tsx";
import { SchedulesSection } from "./schedules.tsx";
import { SystemSection } from "./system.tsx";
import { TenantsSection } from "./tenants.tsx";
import { Work } from "./work.tsx";

export interface Section {
  /** The route's `section`. */
  readonly id: string;
  readonly title: string;
  readonly Component: ComponentType;
  /** Whether it can show a past position. If so, the frame shows the slider. */
  readonly supportsPast?: boolean;
}

export const SECTIONS: readonly Section[] = [
  { id: "overview", title: "Overview", Component: Overview, supportsPast: true },
  { id: "work", title: "Work", Component: Work, supportsPast: true },
  { id: "members", title: "Members", Component: Members, supportsPast: true },
  { id: "activity", title: "Activity", Component: ActivitySection },
  { id: "tenants", title: "Tenants", Component: TenantsSection },
  { id: "schedules", title: "Schedules", Component: SchedulesSection },
  { id: "state", title: "State", Component: StateSection },
  { id: "system", title: "System", Component: SystemSection },
];
