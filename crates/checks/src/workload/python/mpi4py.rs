//! Finds the MPI that mpi4py will load.

use super::libraries::Reader;
use crate::files::noted;
use crate::workload::loader::EXECUTABLE;
use crate::workload::model::{Evidence, Stack};
use crate::workload::mpi::{self, Banner, Caller};
use std::path::{Path, PathBuf};

/// Importing one of these modules starts MPI.
const STARTS_MPI: [&str; 4] = [
    "mpi4py.MPI",
    "mpi4py.futures",
    "mpi4py.bench",
    "mpi4py.util.pkl5",
];

const MOST_PLACES: usize = 8;

/// A family of MPIs for which mpi4py's wheel has a module.
#[derive(Clone, Copy)]
enum Abi {
    Mpich,
    OpenMpi,
}

impl Reader<'_> {
    pub fn mpi4py(&mut self, banner: Banner) {
        if !STARTS_MPI.iter().any(|module| self.imports.has(module)) {
            return;
        }
        let is_certain = STARTS_MPI
            .iter()
            .any(|module| self.imports.certainly_has(module));
        let import_starts_it = self.import_starts_mpi();
        let package = self.package("mpi4py");
        if !import_starts_it && !self.imports.mentions("MPI.Init") {
            return;
        }
        if package.is_none() && !self.may_be_installed_later() {
            return;
        }
        let evidence = Evidence::called_or_loadable(is_certain && import_starts_it);
        self.workload.note(Stack::Mpi, evidence);

        let Some(module) = package.and_then(|package| self.mpi_module(&package)) else {
            return;
        };
        self.closure.dlopen(self.root, &module, EXECUTABLE);
        self.workload.mpi = mpi::read(
            self.root,
            self.launch,
            &self.closure,
            Caller::default(),
            banner,
        );
        let finds_its_own = self
            .imports
            .mentions_any(&["sys.path", "addsitedir", "CDLL"]);
        // A `try` around the import lets the program go on without it.
        if is_certain && !finds_its_own {
            self.workload.missing = self.closure.missing.clone();
            self.workload.doubts = self.closure.doubts.clone();
        }
    }

    fn import_starts_mpi(&self) -> bool {
        if self
            .imports
            .sources
            .iter()
            .any(|source| source.turns_off_mpi())
        {
            return false;
        }
        let value = self
            .launch
            .env
            .get("MPI4PY_RC_INITIALIZE")
            .unwrap_or_default();
        !matches!(
            value.to_ascii_lowercase().as_str(),
            "0" | "no" | "off" | "false"
        )
    }

    /// Finds the extension module that links the MPI. A build from source has one.
    /// A wheel has one for each family, and goes by the MPI that it can load.
    fn mpi_module(&mut self, package: &Path) -> Option<PathBuf> {
        let tag = format!(".cpython-{}", self.environment.version.replace('.', ""));
        let mut names = noted(self.root.list(package))?;
        names.retain(|name| {
            let fits_interpreter = name.contains(&tag) || !name.contains(".cpython-");
            name.starts_with("MPI.") && name.ends_with(".so") && fits_interpreter
        });
        let for_mpich = names.iter().find(|name| name.starts_with("MPI.mpich."));
        let for_open_mpi = names.iter().find(|name| name.starts_with("MPI.openmpi."));
        let (Some(for_mpich), Some(for_open_mpi)) = (for_mpich, for_open_mpi) else {
            return names.first().map(|name| package.join(name));
        };
        match self.stated_abi().or_else(|| self.abi_of_first_libmpi())? {
            Abi::Mpich => Some(package.join(for_mpich)),
            Abi::OpenMpi => Some(package.join(for_open_mpi)),
        }
    }

    fn stated_abi(&self) -> Option<Abi> {
        let name = self.launch.env.get("MPI4PY_MPIABI")?;
        if name.to_ascii_lowercase().replace([' ', '-', '_'], "") == "openmpi" {
            Some(Abi::OpenMpi)
        } else {
            Some(Abi::Mpich)
        }
    }

    fn abi_of_first_libmpi(&mut self) -> Option<Abi> {
        let places = self.places_of_libmpi().into_iter().take(MOST_PLACES);
        let mut files = places.flat_map(libmpi_files);
        let index = files.find_map(|file| self.closure.dlopen(self.root, file, EXECUTABLE))?;
        let soname = self.closure.objects[index].linkage.soname.as_deref();
        if soname == Some("libmpi.so.40".as_ref()) {
            Some(Abi::OpenMpi)
        } else {
            Some(Abi::Mpich)
        }
    }

    fn places_of_libmpi(&self) -> Vec<PathBuf> {
        if let Some(list) = self.launch.env.raw("MPI4PY_LIBMPI") {
            return std::env::split_paths(list).collect();
        }
        let mut places = Vec::new();
        for prefix in &self.environment.prefixes {
            if prefix != Path::new("/usr") {
                places.push(prefix.join("lib"));
            }
        }
        // An empty place leaves the search to the loader.
        places.push(PathBuf::new());
        places
    }
}

/// A place is either a library or a directory that may hold one.
fn libmpi_files(place: PathBuf) -> Vec<PathBuf> {
    let name = place.file_name().unwrap_or_default();
    if name.to_string_lossy().contains(".so") {
        return vec![place];
    }
    let names = ["libmpi.so", "libmpi.so.12", "libmpi.so.40"];
    names.iter().map(|name| place.join(name)).collect()
}
