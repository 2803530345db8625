// Writes schemas.json: what Zod 4 and zod-to-json-schema (for Zod 3) make of these types.
//
//   npm install zod@4.6.7 zod-4.1@npm:zod@4.1.12 zod-to-json-schema@3.25.2
//   node write.mjs > schemas.json
import * as z from "zod";
import * as older from "zod-4.1";
import * as z3 from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const Category = z.object({
  name: z.string().max(8),
  get children() {
    return z.array(Category).max(2);
  },
});
const Point = z.object({ x: z.int(), y: z.int() }).meta({ id: "Point" });
const Expression = z.discriminatedUnion("op", [
  z.object({ op: z.literal("number"), value: z.int32() }),
  z.object({
    op: z.enum(["neg", "abs"]),
    get operand() {
      return Expression;
    },
  }),
]);

const four = {
  record: z.record(z.string(), z.number()),
  record_with_enum_keys: z.record(z.enum(["cpu", "gpu"]), z.int().nonnegative()),
  partial_record: z.partialRecord(z.enum(["en", "de", "fr"]), z.string()),
  record_with_key_pattern: z.record(z.string().regex(/^[A-Z_]+$/), z.string()),
  record_with_key_lengths: z.record(z.string().min(2).max(4), z.boolean()),
  record_with_uuid_keys: z.record(z.uuid(), z.null()),
  record_with_number_keys: z.record(z.int(), z.string()),
  discriminated_union: z.discriminatedUnion("type", [
    z.object({ type: z.literal("click"), at: Point }),
    z.object({ type: z.literal("drag"), from: Point, to: Point }),
    z.object({ type: z.literal("key"), key: z.string().length(1) }),
  ]),
  recursive_union: Expression,
  exclusive_union: z.xor([z.string(), z.number(), z.array(z.boolean())]),
  tuple: z.tuple([z.string(), z.number(), z.boolean().optional()]),
  tuple_with_rest: z.tuple([z.literal("sum")], z.int().min(0).max(99)),
  recursion: Category,
  any_json: z.json(),
  email: z.object({ to: z.email(), html: z.email({ pattern: z.regexes.html5Email }) }),
  short_email: z.email().max(24),
  urls: z.object({ any: z.url(), web: z.httpUrl() }),
  hostname: z.hostname(),
  uuids: z.object({ any: z.uuid(), v4: z.uuidv4(), v7: z.uuidv7(), guid: z.guid() }),
  ids: z.object({ cuid: z.cuid(), cuid2: z.cuid2(), ulid: z.ulid(), nanoid: z.nanoid(), ksuid: z.ksuid() }),
  dates: z.object({ day: z.iso.date(), at: z.iso.datetime(), zoned: z.iso.datetime({ offset: true }) }),
  local_times: z.object({ time: z.iso.time(), at: z.iso.datetime({ local: true }) }),
  duration: z.iso.duration(),
  addresses: z.object({ v4: z.ipv4(), v6: z.ipv6(), net4: z.cidrv4(), net6: z.cidrv6(), mac: z.mac() }),
  encodings: z.object({ plain: z.base64(), url: z.base64url(), hex: z.hex(), md5: z.hash("md5"), phone: z.e164() }),
  emoji: z.emoji(),
  affixes: z.object({ a: z.string().startsWith("a.").endsWith("]"), b: z.string().includes("@").lowercase() }),
  password: z.string().regex(/^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z\d]{8,12}$/),
  slug: z.string().regex(/^(?!-)(?!.*--)[a-z0-9-]{1,12}(?<!-)$/),
  template_literal: z.templateLiteral([z.int(), z.enum(["px", "em"])]),
  integers: z.object({ safe: z.int(), small: z.int32(), unsigned: z.uint32(), positive: z.int().positive() }),
  floats: z.object({ single: z.float32(), double: z.float64(), open: z.number().gt(0).lt(1) }),
  multiples: z.object({ five: z.int().multipleOf(5), quarter: z.number().min(0).max(9).multipleOf(0.25) }),
  intersection: z.intersection(z.looseObject({ a: z.string() }), z.looseObject({ b: z.int() })),
  never: z.object({ kept: z.boolean(), gone: z.never().optional(), none: z.array(z.never()) }),
  literals: z.object({ one: z.literal(1), some: z.literal(["a", 2, null]), yes: z.literal(true) }),
  nullable: z.object({ a: z.string().nullable(), b: z.int().nullish(), c: z.enum(["x", "y"]).default("x") }),
  catchall: z.object({ id: z.int().readonly().describe("The key") }).catchall(z.boolean()),
  unknown: z.object({ any: z.any(), list: z.array(z.unknown()).min(1).max(2) }),
};

const Tree = z3.lazy(() => z3.object({ value: z3.number().int(), left: Tree.optional() }));
const Address = z3.object({ city: z3.string().min(1), zip: z3.string().regex(/^\d{5}$/) });
const text = z3.string();

const three = {
  record: z3.record(z3.number()),
  record_with_enum_keys: z3.record(z3.enum(["a", "b"]), z3.boolean()),
  record_with_key_rules: z3.record(text.min(2).regex(/^[a-z]+$/), z3.null()),
  discriminated_union: z3.discriminatedUnion("ok", [
    z3.object({ ok: z3.literal(true), data: text }),
    z3.object({ ok: z3.literal(false), code: z3.number().int().gte(400).lt(600) }),
  ]),
  tuples: z3.object({ pair: z3.tuple([text, z3.number()]), rest: z3.tuple([z3.boolean()]).rest(text) }),
  set_of_enum: z3.set(z3.enum(["read", "write", "admin"])).min(1),
  set_of_booleans: z3.set(z3.boolean()),
  map: z3.map(text, z3.number().int()),
  recursion: Tree,
  reused: z3.object({ home: Address, work: Address, past: z3.array(Address).max(1) }),
  formats: z3.object({ email: text.email(), url: text.url(), id: text.uuid(), ip: text.ip() }),
  times: z3.object({ at: text.datetime(), day: text.date(), span: text.duration(), date: z3.date() }),
  patterns: z3.object({ cuid: text.cuid(), ulid: text.ulid(), base64: text.base64(), net: text.cidr({ version: "v4" }) }),
  affixes: text.startsWith("(a b)").endsWith("}").includes(":"),
  bigint: z3.object({ n: z3.bigint(), step: z3.number().int().multipleOf(3).negative() }),
  intersection: z3.intersection(z3.object({ a: text }), z3.object({ b: z3.boolean() })),
  optional: z3.object({ list: z3.array(text.optional()).max(3), gone: z3.undefined(), maybe: text.nullable() }),
  union: z3.union([text, z3.number(), z3.null(), z3.nativeEnum({ Up: 1, Down: "down" })]),
};

const cases = [
  ...Object.entries(four).map(([name, type]) => [`zod4_${name}`, z.toJSONSchema(type)]),
  ["zod4_draft_7", z.toJSONSchema(four.tuple_with_rest, { target: "draft-7" })],
  ["zod4_older_email", older.toJSONSchema(older.email())], // whose pattern has lookaheads
  ...Object.entries(three).map(([name, type]) => [`zod3_${name}`, zodToJsonSchema(type)]),
  ["zod3_named", zodToJsonSchema(Tree, "Tree")],
];

const lines = cases.map(([name, schema]) => `${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
console.log(`{\n${lines.join(",\n")}\n}`);
