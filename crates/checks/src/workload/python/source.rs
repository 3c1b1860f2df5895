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
const MOST_IMPORTS: usize = 512;

#[derive(Debug, PartialEq)]
pub struct Import {
    /// With leading dots if it is relative. `from a import b` gives both `a` and `a.b`.
    pub module: String,
    /// It stands at the top level, and not in a function, an `if` or a `try`.
    pub is_certain: bool,
}

/// Source without its comments and docstrings.
pub struct Source(String);

impl Source {
    pub fn new(text: &str) -> Self {
        let text = replace(replace(text.into(), "\r\n", "\n"), "\r", "\n");
        let (mut code, mut rest) = (
            String::with_capacity(text.len()),
            text.trim_start_matches('\u{feff}'),
        );
        while let Some(start) = memchr3(b'#', b'"', b'\'', rest.as_bytes()) {
            code += &rest[..start];
            rest = &rest[start..];
            let length = match rest.get(..3) {
                _ if rest.starts_with('#') => rest.find('\n').unwrap_or(rest.len()),
                Some(quotes @ ("\"\"\"" | "'''")) => {
                    rest[3..].find(quotes).map_or(rest.len(), |end| end + 6)
                }
                _ => {
                    let length = short_string(rest);
                    // It may name a variable or a backend, but it holds no statement.
                    code.extend(rest[..length].split(';'));
                    length
                }
            };
            rest = &rest[length..];
        }
        Self(replace(code + rest, "\\\n", " "))
    }

    pub fn mentions(&self, text: &str) -> bool {
        memmem::find(self.0.as_bytes(), text.as_bytes()).is_some()
    }

    /// A side group, from `new_group`, does not replace the main one's.
    pub fn names_backend(&self, name: &str) -> bool {
        let is_for_a_side_group = |at: usize| {
            let call = self.0[..at].rsplit_once("new_group(");
            call.is_some_and(|(_, rest)| {
                rest.len() < 256 && rest.matches(')').count() <= rest.matches('(').count()
            })
        };
        let forms = [
            format!("{name}\""),
            format!("{name}'"),
            format!("Backend.{}", name.to_uppercase()),
        ];
        forms
            .iter()
            .flat_map(|form| memmem::find_iter(self.0.as_bytes(), form).take(16))
            .any(|at| !is_for_a_side_group(at))
    }

    /// As `rc.initialize = False` or `rc(initialize=False)`.
    pub fn turns_off_mpi(&self) -> bool {
        let is_off = |(at, name): (usize, &str)| {
            let line = self.0[..at].rsplit('\n').next().unwrap_or_default();
            let value = self.0[at + name.len()..]
                .trim_start()
                .strip_prefix('=')
                .map(str::trim_start);
            (line.ends_with("rc.") || self.mentions("rc("))
                && value.is_some_and(|value| value.starts_with(['F', '0']))
        };
        self.mentions("MPI4PY_RC_INITIALIZE")
            || self.0.match_indices("initialize").take(64).any(is_off)
    }

    /// The variables that it may set through `os.environ`.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let sets_any = ["environ.update", "environ.pop", "del os.environ", "putenv"]
            .iter()
            .any(|call| self.mentions(call));
        let starts = VARIABLE_PREFIXES
            .iter()
            .flat_map(|prefix| memmem::find_iter(self.0.as_bytes(), prefix).take(256));
        starts.filter_map(move |at| {
            let text = &self.0[at..];
            let (name, rest) =
                text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?);
            let rest = rest.trim_start_matches(['"', '\'', ']', ' ']);
            (name.len() < 64 && (sets_any || rest.starts_with('=') && !rest.starts_with("==")))
                .then_some(name)
        })
    }

    /// `is_main` for the file that Python is started with.
    pub fn imports(&self, is_main: bool) -> Vec<Import> {
        let (mut imports, mut lines) = (Vec::new(), self.0.lines());
        let keyword = memmem::Finder::new("import");
        // In the block under `if __name__ == "__main__":`, and how far that is indented.
        let (mut is_in_main, mut main_indent) = (false, None);
        while let Some(line) = lines.next().filter(|_| imports.len() < MOST_IMPORTS) {
            let indent = line.len() - line.trim_start().len();
            if indent == 0 && !line.is_empty() {
                (is_in_main, main_indent) = (is_main && line.starts_with("if __name__ =="), None);
            } else if is_in_main && indent < line.len() {
                main_indent.get_or_insert(indent);
            }
            if keyword.find(line.as_bytes()).is_none() {
                continue;
            }
            let mut line = line.to_owned();
            if line.contains("import (") && !line.contains(')') {
                line.extend(
                    lines
                        .clone()
                        .take(64)
                        .take_while(|line| !line.contains(')')),
                );
            }
            // As in `try: import a`.
            let (is_inline, body) = line
                .split_once(':')
                .map_or((false, &*line), |(head, body)| {
                    match head.contains("import") {
                        true => (false, &*line),
                        false => (true, body),
                    }
                });
            let is_certain = !is_inline && (indent == 0 || main_indent == Some(indent));
            let modules = body.split(';').flat_map(modules_of).take(MOST_IMPORTS);
            imports.extend(modules.map(|module| Import { module, is_certain }));
        }
        imports
    }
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
    let (quote, mut is_escaped) = (text.as_bytes()[0], false);
    for (at, byte) in text.bytes().enumerate().skip(1) {
        match byte {
            b'\n' if !is_escaped => return at,
            _ if byte == quote && !is_escaped => return at + 1,
            _ => is_escaped = byte == b'\\' && !is_escaped,
        }
    }
    text.len()
}

fn modules_of(statement: &str) -> Vec<String> {
    let is_module = |name: &&str| {
        name.len() < 256
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.')
    };
    let names = |list: &str| -> Vec<String> {
        let items = list
            .split([',', '(', ')'])
            .filter_map(|item| item.split_whitespace().next());
        items.filter(is_module).map(String::from).collect()
    };
    match statement.trim().split_once([' ', '\t']) {
        Some(("import", list)) => names(list),
        Some(("from", rest)) => {
            let Some((package, list)) = rest
                .split_once(" import")
                .map(|(package, list)| (package.trim(), list))
            else {
                return Vec::new();
            };
            let dot = if package.ends_with('.') { "" } else { "." };
            let members = names(list)
                .into_iter()
                .map(|name| format!("{package}{dot}{name}"));
            [package.to_owned()]
                .into_iter()
                .chain(members)
                .filter(|_| is_module(&package))
                .collect()
        }
        _ => Vec::new(),
    }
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
}
