//! Picks the imports, and a few telling words, out of Python source.

use memchr::{memchr3, memmem};

const VARIABLE_PREFIXES: [&str; 8] = [
    "NCCL_",
    "UCX_",
    "GLOO_",
    "MASTER_",
    "OMP_",
    "MKL_",
    "OPENBLAS_",
    "CUDA_VISIBLE",
];
// These bound the work that a file can cause, whatever it holds.
const MOST_IMPORTS: usize = 512;
const MOST_LINES_OF_AN_IMPORT: usize = 64;
const MOST_MENTIONS_OF_A_BACKEND: usize = 16;
const MOST_MENTIONS_OF_INITIALIZE: usize = 64;
const MOST_MENTIONS_OF_A_PREFIX: usize = 256;
const LONGEST_ARGUMENTS: usize = 255;
const LONGEST_MODULE_NAME: usize = 255;
const LONGEST_VARIABLE_NAME: usize = 63;

/// One module that a file imports.
#[derive(Debug, PartialEq)]
pub struct Import {
    /// The name has leading dots if it is relative. `from a import b` gives both `a` and `a.b`.
    pub module: String,
    /// It stands at the top level, and not in a function, an `if` or a `try`.
    pub is_certain: bool,
}

/// Source without its comments and docstrings.
pub struct Source(String);

/// Tells, line by line, whether a statement is certain to run.
struct Blocks {
    is_main_file: bool,
    /// The line is in the block under `if __name__ == "__main__":`.
    is_in_main_block: bool,
    /// How far that block is indented.
    main_indent: Option<usize>,
    indent: usize,
}

impl Blocks {
    fn new(is_main_file: bool) -> Self {
        Self {
            is_main_file,
            is_in_main_block: false,
            main_indent: None,
            indent: 0,
        }
    }

    fn move_to(&mut self, line: &str) {
        self.indent = line.len() - line.trim_start().len();
        let is_blank = self.indent == line.len();
        if is_blank {
            return;
        }
        if self.indent == 0 {
            self.is_in_main_block = self.is_main_file && line.starts_with("if __name__ ==");
            self.main_indent = None;
        } else if self.is_in_main_block && self.main_indent.is_none() {
            self.main_indent = Some(self.indent);
        }
    }

    fn line_is_certain(&self) -> bool {
        self.indent == 0 || self.main_indent == Some(self.indent)
    }
}

impl Source {
    pub fn new(text: &str) -> Self {
        const BYTE_ORDER_MARK: char = '\u{feff}';
        let text = replace(text.into(), "\r\n", "\n");
        let text = replace(text, "\r", "\n");
        let mut code = String::with_capacity(text.len());
        let mut rest = text.trim_start_matches(BYTE_ORDER_MARK);
        while let Some(start) = memchr3(b'#', b'"', b'\'', rest.as_bytes()) {
            code += &rest[..start];
            rest = &rest[start..];
            if let Some(length) = comment_or_docstring(rest) {
                rest = &rest[length..];
                continue;
            }
            let (string, after) = rest.split_at(short_string(rest));
            // A string may name a variable or a backend, but it holds no statement.
            code.extend(string.split(';'));
            rest = after;
        }
        code += rest;
        Self(replace(code, "\\\n", " "))
    }

    pub fn mentions(&self, text: &str) -> bool {
        memmem::find(self.0.as_bytes(), text.as_bytes()).is_some()
    }

    /// Whether it names this backend of torch.distributed for its main group.
    pub fn names_backend(&self, name: &str) -> bool {
        let forms = [
            format!("{name}\""),
            format!("{name}'"),
            format!("Backend.{}", name.to_uppercase()),
        ];
        forms.iter().any(|form| {
            let mentions = memmem::find_iter(self.0.as_bytes(), form);
            mentions
                .take(MOST_MENTIONS_OF_A_BACKEND)
                .any(|at| !self.is_for_a_side_group(at))
        })
    }

    /// A side group, from `new_group`, does not replace the main one's backend.
    fn is_for_a_side_group(&self, at: usize) -> bool {
        let Some((_, arguments)) = self.0[..at].rsplit_once("new_group(") else {
            return false;
        };
        arguments.len() <= LONGEST_ARGUMENTS
            && arguments.matches(')').count() <= arguments.matches('(').count()
    }

    /// Whether it keeps mpi4py from starting MPI, as with `rc.initialize = False` or
    /// `rc(initialize=False)`.
    pub fn turns_off_mpi(&self) -> bool {
        if self.mentions("MPI4PY_RC_INITIALIZE") {
            return true;
        }
        for (at, name) in self
            .0
            .match_indices("initialize")
            .take(MOST_MENTIONS_OF_INITIALIZE)
        {
            let is_of_rc = self.0[..at].ends_with("rc.") || self.mentions("rc(");
            if is_of_rc && assigns_false(&self.0[at + name.len()..]) {
                return true;
            }
        }
        false
    }

    /// The variables that it may set through `os.environ`.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let calls = ["environ.update", "environ.pop", "del os.environ", "putenv"];
        let sets_any = calls.iter().any(|call| self.mentions(call));
        let starts = VARIABLE_PREFIXES.iter().flat_map(|prefix| {
            memmem::find_iter(self.0.as_bytes(), prefix).take(MOST_MENTIONS_OF_A_PREFIX)
        });
        starts.filter_map(move |at| {
            let text = &self.0[at..];
            let (name, rest) = text.split_at(text.find(|c| !is_name_character(c))?);
            if name.len() > LONGEST_VARIABLE_NAME {
                return None;
            }
            if sets_any || assigns_to_key(rest) {
                Some(name)
            } else {
                None
            }
        })
    }

    /// Lists what it imports. `is_main` is for the file that Python is started with.
    pub fn imports(&self, is_main: bool) -> Vec<Import> {
        let keyword = memmem::Finder::new("import");
        let mut imports = Vec::new();
        let mut blocks = Blocks::new(is_main);
        let mut lines = self.0.lines();
        while imports.len() < MOST_IMPORTS
            && let Some(line) = lines.next()
        {
            blocks.move_to(line);
            if keyword.find(line.as_bytes()).is_none() {
                continue;
            }
            let line = with_continuation(line, lines.clone());
            let inline_body = inline_body(&line);
            let is_certain = inline_body.is_none() && blocks.line_is_certain();
            let statements = inline_body.unwrap_or(&line).split(';');
            for module in statements.flat_map(modules_of).take(MOST_IMPORTS) {
                imports.push(Import { module, is_certain });
            }
        }
        imports
    }
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Whether the text after a name goes on with `= False` or `= 0`.
fn assigns_false(rest: &str) -> bool {
    let value = rest.trim_start().strip_prefix('=');
    value.is_some_and(|value| value.trim_start().starts_with(['F', '0']))
}

/// Whether the text after a name goes on as in `environ["NAME"] = value`.
fn assigns_to_key(rest: &str) -> bool {
    let rest = rest.trim_start_matches(['"', '\'', ']', ' ']);
    rest.starts_with('=') && !rest.starts_with("==")
}

/// Joins to `line` the following ones that belong to its `import (`.
fn with_continuation(line: &str, following: std::str::Lines) -> String {
    let mut whole = line.to_owned();
    if !leaves_an_import_open(line) {
        return whole;
    }
    for next in following.take(MOST_LINES_OF_AN_IMPORT) {
        whole.push(' ');
        if let Some((last_names, _)) = next.split_once(')') {
            whole += last_names;
            break;
        }
        whole += next;
    }
    whole
}

fn leaves_an_import_open(line: &str) -> bool {
    let Some((before, names)) = line.rsplit_once('(') else {
        return false;
    };
    before.trim_end().ends_with(" import") && !names.contains(')')
}

/// The part after the colon of a line such as `try: import a`.
fn inline_body(line: &str) -> Option<&str> {
    let (head, body) = line.split_once(':')?;
    if head.contains("import") {
        return None;
    }
    Some(body)
}

/// The length of the comment or the triple-quoted string that `text` starts with, if it has one.
fn comment_or_docstring(text: &str) -> Option<usize> {
    if text.starts_with('#') {
        return Some(text.find('\n').unwrap_or(text.len()));
    }
    for quotes in ["\"\"\"", "'''"] {
        if let Some(inside) = text.strip_prefix(quotes) {
            return match inside.find(quotes) {
                Some(length) => Some(length + 2 * quotes.len()),
                None => Some(text.len()),
            };
        }
    }
    None
}

/// Most files have no `old`, and std is slow to find that out.
fn replace(text: String, old: &str, new: &str) -> String {
    if memmem::find(text.as_bytes(), old.as_bytes()).is_some() {
        text.replace(old, new)
    } else {
        text
    }
}

/// The length of the string that `text` starts with. One that is never closed ends with its line.
fn short_string(text: &str) -> usize {
    let quote = text.as_bytes()[0];
    let mut is_escaped = false;
    for (at, byte) in text.bytes().enumerate().skip(1) {
        if is_escaped {
            is_escaped = false;
        } else if byte == b'\n' {
            return at;
        } else if byte == quote {
            return at + 1;
        } else if byte == b'\\' {
            is_escaped = true;
        }
    }
    text.len()
}

fn modules_of(statement: &str) -> Vec<String> {
    match statement.trim().split_once([' ', '\t']) {
        Some(("import", list)) => names_in(list).map(String::from).collect(),
        Some(("from", rest)) => modules_of_from(rest),
        _ => Vec::new(),
    }
}

/// Reads the `a import b, c` after a `from`.
fn modules_of_from(rest: &str) -> Vec<String> {
    let Some((package, list)) = rest.split_once(" import") else {
        return Vec::new();
    };
    let package = package.trim();
    if !is_module_name(package) {
        return Vec::new();
    }
    let dot = if package.ends_with('.') { "" } else { "." };
    let mut modules = vec![package.to_owned()];
    for name in names_in(list) {
        modules.push(format!("{package}{dot}{name}"));
    }
    modules
}

/// The names in a list such as `(a as b, c)`, without their aliases.
fn names_in(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', '(', ')'])
        .filter_map(|item| item.split_whitespace().next())
        .filter(|name| is_module_name(name))
}

fn is_module_name(name: &str) -> bool {
    name.len() <= LONGEST_MODULE_NAME && name.chars().all(|c| is_name_character(c) || c == '.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imports_are_found_in_code_and_nowhere_else() {
        let text = "'''\nimport doc\n'''\nimport a.b as c, d # import e\nprint('x; import f')\nfrom g import (\n h,\n i as j,\n)\n\
            def k():\n    from . import l\ntry: import m\nx = 1; import n\r\n";
        let found: Vec<_> = Source::new(text)
            .imports(true)
            .into_iter()
            .map(|import| (import.module, import.is_certain))
            .collect();
        let expected = [
            ("a.b", true),
            ("d", true),
            ("g", true),
            ("g.h", true),
            ("g.i", true),
            (".", false),
            (".l", false),
            ("m", false),
            ("n", true),
        ];
        assert_eq!(
            found,
            expected.map(|(module, is_certain)| (module.to_owned(), is_certain))
        );
    }

    #[test]
    fn every_name_between_the_parentheses_of_an_import_is_found() {
        for text in [
            "from a import (b,\n    c)\nd, e = 1, 2\n",
            "from a import(\n    b,\n    c\n)\n",
            "from a import  (b\nas x,\nc)\n",
            "f(); from a import (b,\n    c)\n",
        ] {
            let imports = Source::new(text).imports(true);
            let modules: Vec<_> = imports.iter().map(|import| &import.module).collect();
            assert_eq!(modules, ["a", "a.b", "a.c"], "{text}");
        }
    }
}
