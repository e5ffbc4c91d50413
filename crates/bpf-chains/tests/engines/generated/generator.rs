//! Writes random C programs whose behaviour is fully defined.
//!
//! Expressions have no side effects and have the type `u64`. Indexes are masked, divisors are
//! not zero, and loops are short.

use fastrand::Rng;

const INTEGERS: [&str; 8] = ["u8", "s8", "u16", "s16", "u32", "s32", "u64", "s64"];
const RECORDS: [&str; 4] = ["struct bits", "struct packed", "struct plain", "union overlay"];
const STRINGS: [&str; 4] = ["\"SQLite\"", "\"PAR1\"", "\"a longer string\" + 9", "\"ite\\0\""];
/// The bytes in each array of bytes.
const BUFFER_BYTES: usize = 48;

pub struct Source {
    pub text: String,
    /// Words from the errors with which Byway may refuse it.
    pub refusals: Vec<&'static str>,
}

/// The names that a statement can use.
#[derive(Clone, Default)]
struct Scope {
    /// Integers that can be assigned. `#` stands for any expression.
    variables: Vec<String>,
    /// Integers that can only be read.
    constants: Vec<String>,
    /// Pointers to `BUFFER_BYTES` writable bytes.
    buffers: Vec<String>,
    functions: Vec<String>,
    in_loop: bool,
}

struct Generator {
    random: Rng,
    scope: Scope,
    names: usize,
    version: u8,
    /// Statements that add the global variables to the hash.
    summary: String,
    refusals: Vec<&'static str>,
}

/// A program for this `version` of the instruction set: 3 adds atomics, and 4 signed division.
pub fn generate(seed: u64, version: u8) -> Source {
    let mut generator = Generator {
        random: Rng::with_seed(seed),
        scope: Scope::default(),
        names: 0,
        version,
        summary: String::new(),
        refusals: vec![],
    };
    Source { text: generator.program(), refusals: generator.refusals }
}

fn pick<T: ToString>(random: &mut Rng, choices: &[T]) -> String {
    choices[random.usize(..choices.len())].to_string()
}

impl Generator {
    fn pick(&mut self, choices: &[&str]) -> String {
        pick(&mut self.random, choices)
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    fn several(&mut self, count: usize, mut one: impl FnMut(&mut Self) -> String) -> Vec<String> {
        (0..count).map(|_| one(self)).collect()
    }

    fn number(&mut self) -> String {
        let edge = 1u64 << [0, 7, 8, 15, 16, 31, 32, 63][self.random.usize(..8)];
        let edge = edge.wrapping_add_signed(self.random.i64(-1..=1));
        let any = self.random.u64(..);
        format!("{:#x}ULL", [edge, edge.wrapping_neg(), any, any % 70][self.random.usize(..4)])
    }

    fn numbers(&mut self, count: usize) -> String {
        self.several(count, Self::number).join(", ")
    }

    fn program(&mut self) -> String {
        self.scope.constants = vec!["DATA[# & 511]".into(), "byway_context.hop".into()];
        self.scope.variables = vec!["SCRATCH[# & 127]".into()];
        self.scope.buffers = vec!["(SCRATCH + 8)".into(), "(SCRATCH + 37)".into()];
        let (globals, functions) = (self.random.usize(2..8), self.random.usize(0..5));
        let globals = self.several(globals, Self::global).concat();
        let functions = self.several(functions, Self::function).concat();
        let (body, summary) = (self.block(2) + &self.calls(), &self.summary);
        let prelude = include_str!("prelude.c");
        format!(
            "{prelude}{globals}{functions}BYWAY_CHAIN(generated, chain) {{\n{body}{summary}\
             if (chain->hop < 2) return byway_read(chain, 0, 512);\n\
             memcpy(SCRATCH + 128, &hash, 8);\nreturn byway_done(chain, 136);\n}}\n"
        )
    }

    /// Calls each function once, so that none is left out.
    fn calls(&mut self) -> String {
        let call = |function| format!("{{ u64 x = {function}(#, #, SCRATCH, #, #); MIX(x); }}\n");
        let calls: String = self.scope.functions.iter().map(call).collect();
        self.fill(&calls, 1)
    }

    fn global(&mut self) -> String {
        let (name, integer) = (self.name(), self.pick(&INTEGERS));
        let storage = self.pick(&["", "static", "static", "__attribute__((weak))"]);
        let constant = self.pick(&["", "const"]);
        match self.random.u8(..8) {
            0 => {
                self.scope.constants.push(format!("{name}[# & 7]"));
                self.scope.constants.push(format!("{name}[{}]", self.random.u8(..8)));
                format!("{storage} const {integer} {name}[8] = {{ {} }};\n", self.numbers(7))
            }
            1 => {
                let [a, b, c] = [(); 3].map(|()| self.pick(&STRINGS));
                self.scope.constants.push(format!("{name}[# % 3][# & 3]"));
                self.scope.constants.push(format!("({name}[# & 3] == 0)"));
                format!("{storage} const char *{constant} {name}[] = {{ {a}, {b}, {c}, 0 }};\n")
            }
            2 => {
                let [a, b] = [(); 2].map(|()| self.pick(&STRINGS));
                self.scope.variables.push(format!("{name}[# & 1].next->next->value"));
                self.scope.constants.push(format!("{name}[# & 1].next->name[# & 3]"));
                self.summary += &format!("MIX({name}[0].value); MIX({name}[1].value);\n");
                let nodes = format!("{{ {name} + 1, {a}, 7 }}, {{ {name}, {b} }}");
                format!("{storage} struct node {name}[2] = {{ {nodes} }};\n")
            }
            3 => {
                let (at, values) = (self.random.u8(..9), self.numbers(9));
                self.scope.buffers.push(format!("{name}[# & 1]"));
                self.summary += &format!("mix_bytes({name}_bytes, 56);\n");
                format!(
                    "{storage} u8 {name}_bytes[56] = {{ {values} }};\n\
                     u8 *{constant} {name}[] = {{ {name}_bytes + {at}, SCRATCH + {at} }};\n"
                )
            }
            4 => {
                let attribute = self.pick(&["aligned(64)", "section(\"own\")", "common"]);
                self.scope.variables.push(format!("{name}[# & 3]"));
                self.summary += &format!("mix_bytes({name}, sizeof({name}));\n");
                format!("{integer} {name}[4] __attribute__(({attribute}));\n")
            }
            _ => {
                let (declaration, summary) = self.variable(&name, Self::number);
                self.summary += &summary;
                format!("{storage} {declaration}")
            }
        }
    }

    /// A declaration, and statements that add the variable to the hash.
    fn variable(&mut self, name: &str, value: fn(&mut Self) -> String) -> (String, String) {
        let (integer, [a, b, c]) = (self.pick(&INTEGERS), [(); 3].map(|()| value(self)));
        let whole = format!("mix_bytes({name}, sizeof({name}));\n");
        match self.random.u8(..7) {
            0 => {
                self.scope.variables.push(format!("{name}[# & 1][# % 3]"));
                let aligned = self.pick(&["", "", "_Alignas(32)", "_Alignas(64)"]);
                (
                    format!(
                        "{aligned} {integer} {name}[2][3] = {{ {{ {a}, {b} }}, {{ {c} }} }};\n"
                    ),
                    whole,
                )
            }
            1 => {
                self.scope.variables.push(format!("{name}[# % {BUFFER_BYTES}]"));
                self.scope.buffers.push(name.into());
                (format!("u8 {name}[{BUFFER_BYTES}] = {{ {a}, {b}, [40] = {c} }};\n"), whole)
            }
            2 => {
                let record = self.pick(&RECORDS);
                let fields = ["a", "b", "c", "d"].map(|field| format!("{name}.{field}"));
                self.scope.variables.extend(fields.clone());
                let summary = fields.map(|field| format!("MIX({field});")).concat();
                (format!("{record} {name} = {{ {a} }};\n"), summary)
            }
            _ => {
                let volatile = self.pick(&["", "", "", "volatile"]);
                self.scope.variables.extend([name.into(), name.into()]);
                (format!("{volatile} {integer} {name} = {a};\n"), format!("MIX({name});\n"))
            }
        }
    }

    fn function(&mut self) -> String {
        let (name, outer) = (self.name(), self.scope.clone());
        let [result, a, b, c, d] = [(); 5].map(|()| self.pick(&INTEGERS));
        let storage = self.pick(&["", "static", "static"]);
        let inlining = self.pick(&["", "__attribute__((noinline))", "__attribute__((noinline))"]);
        self.scope.variables.extend(["a", "b", "c", "d"].map(String::from));
        self.scope.buffers.push("bytes".into());
        let (condition, early) = (self.expression(2), self.expression(1));
        let (body, value) = (self.block(1), self.expression(3));
        self.scope = outer;
        self.scope.functions.push(name.clone());
        format!(
            "{storage} {inlining} {result} {name}({a} a, {b} b, u8 *bytes, {c} c, {d} d) {{\n\
             if ({condition} % 7 == 3) return {early};\n{body}return {value};\n}}\n"
        )
    }

    /// Replaces each `#` with an expression.
    fn fill(&mut self, template: &str, depth: u8) -> String {
        let mut parts = template.split('#');
        let first = parts.next().unwrap().to_owned();
        parts.fold(first, |text, part| text + &self.expression(depth) + part)
    }

    fn expression(&mut self, depth: u8) -> String {
        let Some(depth) = depth.checked_sub(1) else {
            let scalars: Vec<_> =
                self.scope.variables.iter().filter(|v| !v.contains('#')).collect();
            return match self.random.u8(..5) {
                0..3 if !scalars.is_empty() => format!("(u64){}", pick(&mut self.random, &scalars)),
                3 => self.number(),
                _ => format!("(u64)DATA[{}]", self.random.u16(..512)),
            };
        };
        let (integer, other) = (self.pick(&INTEGERS), self.pick(&INTEGERS));
        let bits = self.pick(&["32", "64"]);
        let (word, long) = (self.pick(&["u", "s"]) + &bits, if bits == "64" { "ll" } else { "" });
        let template = match self.random.u8(..22) {
            0..3 => pick(&mut self.random, &self.scope.variables),
            3..6 => pick(&mut self.random, &self.scope.constants),
            6..10 => {
                format!("(u{bits})# {} (u{bits})#", self.pick(&["+", "-", "*", "&", "|", "^"]))
            }
            10 => format!("({word})# >> (# % {bits})"),
            11 => format!("(u{bits})# << (# % {bits})"),
            12 | 13 => {
                let comparison = self.pick(&["<", "<=", "==", "!=", ">", ">=", "&&", "||"]);
                format!("({integer})# {comparison} ({other})#")
            }
            14 => format!("({integer})# < ({integer})# ? # : #"),
            15 if self.version >= 4 => {
                format!("(s{bits})# {} (({integer})# & ~1 | 2)", self.pick(&["/", "%"]))
            }
            15 | 16 => format!("(u{bits})# {} ((u{bits})# | 1)", self.pick(&["/", "%"])),
            17 => format!("__builtin_bswap{}(#)", self.pick(&["16", "32", "64"])),
            // The versions of clang that lack version 4 crash on these two.
            18 if self.version >= 4 => {
                format!("__builtin_{}{long}(# | 256)", self.pick(&["clz", "ctz"]))
            }
            18 => format!("__builtin_popcount{long}(#)"),
            19 => self.pick(&[
                "(((unsigned __int128)# << 40 ^ #) + ~0ULL) >> 50",
                "({ u64 x = #; x << 13 | x >> 51; })",
                "({ s32 x; __builtin_add_overflow((s32)#, (s32)#, &x) ? 1 : x; })",
                "({ s64 x = (s32)#; x < 0 ? -x : x; })",
                "({ u64 x; memcpy(&x, DATA + (# & 255), 8); x; })",
                "({ s16 x; memcpy(&x, DATA + (# & 255), 2); x; })",
            ]),
            20 => format!("{}(u{bits})#", self.pick(&["-", "~", "!"])),
            _ => "#".into(),
        };
        let cast = self.pick(&[&integer, "u64"]);
        format!("(u64)({cast})({})", self.fill(&template, depth))
    }

    fn block(&mut self, depth: u8) -> String {
        let outer = self.scope.clone();
        let (mut text, mut summary) = ("{\n".to_owned(), String::new());
        for _ in 0..self.random.u8(..=depth.max(1)) {
            let name = self.name();
            let (declaration, mix) = self.variable(&name, |this| this.expression(1));
            (text, summary) = (text + &declaration, summary + &mix);
        }
        let count = self.random.usize(1..=2 + usize::from(depth));
        text += &self.several(count, |this| this.statement(depth)).concat();
        self.scope = outer;
        text + &summary + "}\n"
    }

    fn loop_body(&mut self, depth: u8) -> String {
        let was_in_loop = std::mem::replace(&mut self.scope.in_loop, true);
        let body = self.block(depth);
        self.scope.in_loop = was_in_loop;
        body
    }

    fn statement(&mut self, depth: u8) -> String {
        if depth == 0 || self.random.u8(..5) > 1 {
            let template = self.simple_statement();
            return self.fill(&template, 2) + "\n";
        }
        let (name, value, depth) = (self.name(), self.expression(2), depth - 1);
        match self.random.u8(..5) {
            0 => format!("if ({value} & 1) {} else {}", self.block(depth), self.block(depth)),
            1 => {
                let (integer, body) = (self.pick(&INTEGERS), self.loop_body(depth));
                format!(
                    "for ({integer} {name} = 0, end = {value} & 3; {name} < end; {name}++) {body}"
                )
            }
            2 => format!("{{ int {name} = 2; do {} while (--{name}); }}\n", self.loop_body(depth)),
            3 => format!("if ({value} & 2) goto {name};\n{}{name}:;\n", self.block(depth)),
            _ => {
                let [a, b] = [(); 2].map(|()| self.block(depth));
                let last = self.pick(&["default: __builtin_unreachable();", ""]);
                format!(
                    "switch ({value} % 5) {{ case 0: {a} case 3: MIX(3); break; \
                     case 1: case 4: {b} break; case 2: MIX(2); break; {last} }}\n"
                )
            }
        }
    }

    fn simple_statement(&mut self) -> String {
        let variable = pick(&mut self.random, &self.scope.variables);
        let [to, from] = [(); 2].map(|()| pick(&mut self.random, &self.scope.buffers));
        let (prefix, name) = (self.pick(&["", "", "__builtin_"]), self.name());
        let constant_len = self.random.usize(..=40).to_string();
        let len = self.pick(&["# % 41", &constant_len]);
        let call = (!self.scope.functions.is_empty()).then(|| {
            let function = pick(&mut self.random, &self.scope.functions);
            format!("{{ u64 {name} = {function}(#, #, {to}, #, #); MIX({name}); }}")
        });
        match (self.random.u8(..20), call) {
            (0..5, Some(call)) => call,
            (5, _) => format!("{prefix}memcpy({to} + (# & 7), DATA + (# & 255), {len});"),
            (6, _) => format!("{prefix}memmove({to} + (# & 7), {from} + (# & 7), {len});"),
            (7, _) => format!("{prefix}memset({to} + (# & 7), #, {len});"),
            (8, _) => format!(
                "{{ int x = {prefix}memcmp({to}, {from}, {len}); MIX((x > 0) - (x < 0)); }}"
            ),
            (9, _) => {
                let value = self.pick(&["0", "DATA[i]", "from[i + 1]", "from[i] + to[i]"]);
                format!(
                    "{{ u8 *to = {to}, *from = {from}; \
                     for (u64 i = 0, n = {len}; i < n; i++) to[i] = {value}; }}"
                )
            }
            (10, _) if self.scope.in_loop => {
                format!("if (# & 1) {};", self.pick(&["break", "continue"]))
            }
            (11, _) => {
                let record = self.pick(&RECORDS);
                format!(
                    "{{ static {record} {name}[2]; {name}[# & 1].b = #; {record} x = {name}[# & 1]; \
                     {name}[# & 1] = x; MIX({name}[0].b); MIX(x.d); }}"
                )
            }
            (12, _) if self.version >= 3 => {
                let operation = self.pick(&["fetch_and_xor", "fetch_and_or", "lock_test_and_set"]);
                format!(
                    "{{ static u64 x; __sync_fetch_and_add(&x, #); u64 old = __sync_{operation}(&x, #); \
                     old += __sync_val_compare_and_swap(&x, # & x, #); MIX(old + x); }}"
                )
            }
            (13, call) if self.random.u8(..4) == 0 => {
                // Clang sees only the end of this array, and so accepts any size.
                let bytes = [100, 300, 520, 700, 5000][self.random.usize(..5)];
                self.refusals.push("stack frame");
                format!(
                    "{{ volatile u8 large[{bytes}], *p = large + {bytes}; u64 n = {bytes} - DATA[0] % 8;\n\
                     for (u64 i = 0; i < n; i++) *--p = i;\n{}\nwhile (n--) MIX(*p++); }}",
                    call.unwrap_or_default()
                )
            }
            (14, Some(_)) if self.random.u8(..20) == 0 => {
                let function = pick(&mut self.random, &self.scope.functions);
                self.refusals.push("takes the address of");
                format!(
                    "{{ static __typeof__({function}) *volatile p = {function}; \
                     u64 x = p(#, #, {to}, #, #); MIX(x); }}"
                )
            }
            (15 | 16, _) => "MIX(#);".into(),
            _ => format!("{variable} {} #;", self.pick(&["=", "=", "+=", "-=", "*=", "^=", "|="])),
        }
    }
}
