//! Cuts a script into simple commands, and their words into pieces.

use std::iter::Peekable;
use std::str::Chars;

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    /// `$NAME`, `$1` or `${NAME:-default}`.
    Variable {
        name: String,
        default: Option<String>,
        is_quoted: bool,
    },
    /// `"$@"`.
    Arguments,
    /// A command's output, a pattern, or anything else that only the running shell will know.
    Unknown,
}

/// Their result is a question, where another command's failure is an accident.
const TESTS: [&str; 9] = [
    "[", "[[", "test", "grep", "command", "which", "type", "hash", "false",
];

pub type Word = Vec<Piece>;

#[derive(Debug, Default, PartialEq)]
pub struct Statement {
    pub words: Vec<Word>,
    /// It may not run, or runs in a subshell: it lies in an `if`, a loop or a function, or after a test.
    pub is_conditional: bool,
    /// It is part of a pipeline, or runs in the background, so what it sets is lost.
    pub has_own_shell: bool,
    /// What its standard input comes from, if that is not the script's.
    pub input: Word,
    /// As `${NAME:=default}` and `((NAME += 1))` do.
    pub sets_variables: bool,
    /// It closes or replaces a descriptor above 2, which may be `PMI_FD`.
    pub moves_descriptors: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it has {0} that is never closed")]
pub struct Unclosed(&'static str);

struct Parser<'a> {
    chars: Peekable<Chars<'a>>,
    statements: Vec<Statement>,
    current: Statement,
    depth: u32,
    parentheses: u32,
    follows_a_test: bool,
    heredocs: Vec<String>,
}

pub fn parse(script: &str) -> Result<Vec<Statement>, Unclosed> {
    let mut parser = Parser {
        chars: script.chars().peekable(),
        statements: Vec::new(),
        current: Statement::default(),
        depth: 0,
        parentheses: 0,
        follows_a_test: false,
        heredocs: Vec::new(),
    };
    while let Some(&next) = parser.chars.peek() {
        parser.token(next)?;
    }
    parser.end_statement();
    if parser.depth > 0 {
        Err(Unclosed("an if, a loop or a brace"))
    } else {
        Ok(parser.statements)
    }
}

/// The word, if it is plain text.
pub fn literal(word: &Word) -> Option<&str> {
    match &word[..] {
        [Piece::Text(text)] => Some(text),
        _ => None,
    }
}

fn push_text(word: &mut Word, c: char) {
    match word.last_mut() {
        Some(Piece::Text(text)) => text.push(c),
        _ => word.push(Piece::Text(c.into())),
    }
}

impl Parser<'_> {
    fn eat(&mut self, c: char) -> bool {
        self.chars.next_if_eq(&c).is_some()
    }

    fn token(&mut self, next: char) -> Result<(), Unclosed> {
        match next {
            ' ' | '\t' => _ = self.chars.next(),
            '#' => while self.chars.next_if(|c| *c != '\n').is_some() {},
            '<' | '>' => self.redirection()?,
            '\n' | ';' | '&' | '|' | '(' | ')' => self.separator()?,
            _ => {
                let word = self.word()?;
                let is_descriptor = matches!(self.chars.peek(), Some('<' | '>'));
                match literal(&word).and_then(|text| text.parse::<u32>().ok()) {
                    Some(number) if is_descriptor => self.current.moves_descriptors |= number > 2,
                    _ if word.is_empty() => {}
                    _ => self.add_word(word),
                }
            }
        }
        Ok(())
    }

    fn add_word(&mut self, word: Word) {
        match literal(&word).filter(|_| self.current.words.is_empty()) {
            Some("if" | "while" | "until" | "{") => self.depth += 1,
            Some("for" | "case" | "select") => {
                self.depth += 1;
                self.current.words.push(word);
            }
            Some("fi" | "done" | "esac" | "}") => self.depth = self.depth.saturating_sub(1),
            Some("then" | "else" | "elif" | "do" | "!" | "time") => {}
            _ if literal(&word) == Some("{") && self.name() == Some("function") => {
                self.current.words.clear();
                self.depth += 1;
            }
            _ => self.current.words.push(word),
        }
    }

    fn name(&self) -> Option<&str> {
        self.current.words.first().and_then(literal)
    }

    fn end_statement(&mut self) {
        let mut statement = std::mem::take(&mut self.current);
        statement.is_conditional = self.depth > 0 || self.parentheses > 0 || self.follows_a_test;
        if !statement.words.is_empty() {
            self.statements.push(statement);
            self.follows_a_test = false;
        }
    }

    fn separator(&mut self) -> Result<(), Unclosed> {
        let c = self.chars.next();
        if c == Some('&') && self.chars.peek() == Some(&'>') {
            return self.redirection();
        }
        if c == Some('(') && self.chars.peek() == Some(&'(') {
            self.current.sets_variables = true;
            self.current.words.push(vec![Piece::Text("test".into())]);
            return self.skip_to(')', '(').map(drop);
        }
        if c == Some(')') && self.parentheses == 0 {
            // A pattern of a `case`.
            self.current.words.clear();
        }
        let is_array = self
            .current
            .words
            .last()
            .and_then(literal)
            .is_some_and(|text| text.ends_with('='));
        if let (Some('('), true, Some(word)) = (c, is_array, self.current.words.last_mut()) {
            word.push(Piece::Unknown);
            return self.skip_to(')', '(').map(drop);
        }
        // After `cd x &&` the next command is meant to run. After `[ x ] &&` it may not be.
        let is_test = self.follows_a_test || self.name().is_none_or(|name| TESTS.contains(&name));
        let is_single = matches!(c, Some('|' | '&')) && self.chars.peek() != c.as_ref();
        self.current.has_own_shell |= is_single;
        // A pipeline may go on in the next line.
        if c != Some('\n') || !self.current.words.is_empty() || !self.current.has_own_shell {
            self.end_statement();
        }
        match c {
            Some('|') if is_single => {
                (self.current.has_own_shell, self.current.input) = (true, vec![Piece::Unknown])
            }
            Some('|') => self.follows_a_test |= self.eat('|'),
            Some('&') if self.eat('&') => self.follows_a_test |= is_test,
            Some('(') => self.parentheses += 1,
            Some(')') => self.parentheses = self.parentheses.saturating_sub(1),
            Some('\n') => self.skip_heredocs(),
            _ => {}
        }
        Ok(())
    }

    fn redirection(&mut self) -> Result<(), Unclosed> {
        let mut operator = String::new();
        while let Some(c) = self
            .chars
            .next_if(|c| matches!(c, '<' | '>' | '&' | '|') || *c == '-' && operator == "<<")
        {
            operator.push(c);
        }
        while self.eat(' ') {}
        if self.eat('(') {
            return self.skip_to(')', '(').map(drop);
        }
        let target = self.word()?;
        if operator.trim_end_matches('-') == "<<" {
            self.heredocs
                .push(literal(&target).unwrap_or_default().into());
        }
        self.current.moves_descriptors |= literal(&target) == Some("-");
        if operator.starts_with('<') {
            self.current.input = if operator.trim_end_matches('-') == "<<" {
                vec![Piece::Unknown]
            } else {
                target
            };
        }
        Ok(())
    }

    fn skip_heredocs(&mut self) {
        for end in std::mem::take(&mut self.heredocs) {
            while self.chars.peek().is_some() {
                let line: String = self.chars.by_ref().take_while(|c| *c != '\n').collect();
                if line.trim_start_matches('\t') == end {
                    break;
                }
            }
        }
    }

    fn word(&mut self) -> Result<Word, Unclosed> {
        let mut word = Word::new();
        while let Some(c) = self.chars.next_if(|c| !" \t\n;&|()<>".contains(*c)) {
            match c {
                '\\' => self
                    .chars
                    .next()
                    .filter(|c| *c != '\n')
                    .into_iter()
                    .for_each(|c| push_text(&mut word, c)),
                '\'' => {
                    let text = self.skip_to('\'', '\'')?;
                    word.extend(word.is_empty().then(|| Piece::Text(String::new())));
                    text.chars().for_each(|c| push_text(&mut word, c));
                }
                '"' => self.double_quoted(&mut word)?,
                '$' | '`' => self.expansion(c, &mut word, false)?,
                '~' if word.is_empty() => word.push(Piece::Variable {
                    name: "HOME".into(),
                    default: None,
                    is_quoted: true,
                }),
                '*' | '?' => word.push(Piece::Unknown),
                _ => push_text(&mut word, c),
            }
        }
        Ok(word)
    }

    fn double_quoted(&mut self, word: &mut Word) -> Result<(), Unclosed> {
        if word.is_empty() && self.chars.peek() == Some(&'"') {
            word.push(Piece::Text(String::new()));
        }
        loop {
            match self.chars.next().ok_or(Unclosed("a quote"))? {
                '"' => return Ok(()),
                '\\' if self.eat('\n') => {}
                '\\' => push_text(
                    word,
                    self.chars
                        .next_if(|c| "$`\"\\".contains(*c))
                        .unwrap_or('\\'),
                ),
                c @ ('$' | '`') => self.expansion(c, word, true)?,
                c => push_text(word, c),
            }
        }
    }

    fn expansion(&mut self, start: char, word: &mut Word, is_quoted: bool) -> Result<(), Unclosed> {
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let inside = if start == '`' {
            self.skip_to('`', '`').map(|_| "?".into())?
        } else if self.eat('(') {
            self.skip_to(')', '(').map(|_| "?".into())?
        } else if self.eat('{') {
            self.skip_to('}', '{')?
        } else if let Some(c) = self
            .chars
            .next_if(|c| c.is_ascii_digit() || "@*#?$!-".contains(*c))
        {
            c.into()
        } else {
            std::iter::from_fn(|| self.chars.next_if(|c| is_name(*c))).collect()
        };
        self.current.sets_variables |= inside
            .trim_start_matches(is_name)
            .trim_start_matches(':')
            .starts_with('=');
        let (name, default) = inside
            .split_once(":-")
            .map_or((&*inside, None), |(name, default)| (name, Some(default)));
        let is_simple = name.chars().all(is_name)
            && !default.is_some_and(|text| text.contains(['$', '`', '"', '\'']));
        match name {
            // $'...' has escapes that we do not follow.
            "" if !is_quoted && self.chars.peek() == Some(&'\'') => word.push(Piece::Unknown),
            "" => push_text(word, '$'),
            "@" | "*" if default.is_none() && (name == "@" || !is_quoted) => {
                word.push(Piece::Arguments)
            }
            _ if is_simple => word.push(Piece::Variable {
                name: name.into(),
                default: default.map(String::from),
                is_quoted,
            }),
            _ => word.push(Piece::Unknown),
        }
        Ok(())
    }

    /// The text up to the `close` that matches.
    fn skip_to(&mut self, close: char, open: char) -> Result<String, Unclosed> {
        let (mut text, mut depth) = (String::new(), 1u32);
        while let Some(c) = self.chars.next() {
            if open != close && matches!(c, '\'' | '"') {
                text += &format!("{c}{}{c}", self.skip_to(c, c)?);
                continue;
            } else if c == '\\' && close != '\'' {
                text.push(c);
                text.extend(self.chars.next());
                continue;
            } else if c == close {
                depth -= 1;
                if depth == 0 {
                    return Ok(text);
                }
            } else if c == open {
                depth += 1;
            }
            text.push(c);
        }
        Err(Unclosed(if open == close {
            "a quote"
        } else {
            "a bracket"
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each statement's words, with `?` for what is not plain text and `~` before a conditional one.
    fn outline(script: &str) -> Vec<String> {
        let show = |statement: &Statement| {
            let words: Vec<_> = statement
                .words
                .iter()
                .map(|word| literal(word).unwrap_or("?"))
                .collect();
            format!(
                "{}{}",
                if statement.is_conditional { "~" } else { "" },
                words.join("|")
            )
        };
        parse(script).unwrap().iter().map(show).collect()
    }

    #[test]
    fn quotes_redirections_and_comments_are_no_words() {
        let script = "cd 'a b' && x \"c\"\\ d \\\n  '' >log 2>&1 | tee -a $(date; echo ')('); # y\ncat <<-END\n\tz\n\tEND\nw &>log";
        assert_eq!(
            outline(script),
            ["cd|a b", "x|c d|", "tee|-a|?", "cat", "w"]
        );
    }

    #[test]
    fn what_may_not_run_is_conditional() {
        let script =
            "a || b; if c; then d; fi; (e); f() { g; }; case $x in 1) h;; esac; list=(i j); k";
        assert_eq!(
            outline(script),
            ["a", "~b", "~c", "~d", "~e", "f", "~g", "~h", "?", "k"]
        );
    }

    #[test]
    fn what_is_never_closed_is_an_error() {
        for script in ["echo 'a", "echo \"a", "echo $(a", "if a; then b"] {
            assert!(parse(script).is_err(), "{script}");
        }
    }
}
