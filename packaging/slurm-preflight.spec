# Builds for the Slurm whose headers are installed. For one elsewhere, or in a package of another name:
#   rpmbuild --rebuild --define 'slurm_include /opt/slurm/include' *.src.rpm
#   rpmbuild --rebuild --define 'slurm_package slurm-ohpc' --define 'slurm_devel slurm-devel-ohpc' *.src.rpm
# With a Rust from rustup, add --without system_rust.
%bcond_without system_rust
%{!?slurm_include: %global slurm_include %{_includedir}}
%{!?slurm_package: %global slurm_package slurm}
%{!?slurm_devel: %global slurm_devel %{slurm_package}-devel}
%global slurm_number %(sed -n 's/^#define SLURM_VERSION_NUMBER *//p' %{slurm_include}/slurm/slurm_version.h 2>/dev/null | grep . || echo 0)
%global slurm_release %(printf '%%d.%%02d' $((%{slurm_number} >> 16)) $((%{slurm_number} >> 8 & 255)))
%global slurm_next %(printf '%%d.%%02d' $((%{slurm_number} >> 16)) $(((%{slurm_number} >> 8 & 255) + 1)))
# cargo strips the programs.
%global debug_package %{nil}

Name:           slurm-preflight
Version:        0.4.0
Release:        1.slurm%{slurm_release}%{?dist}
Summary:        Finds faults in Slurm jobs early, and explains why a job died
License:        GPL-3.0-or-later
# From `make dist`. It carries its crates, so the build needs no network.
Source0:        %{name}-%{version}.tar.xz

BuildRequires:  make gcc glibc-static clang-devel %{slurm_devel}
%if %{with system_rust}
BuildRequires:  cargo >= 1.88
%endif
# Slurm loads only a plugin that was built for its own release.
Requires:       (%{slurm_package} >= %{slurm_release} with %{slurm_package} < %{slurm_next})

%description
A SPANK plugin for Slurm %{slurm_release}, and a command that runs the same checks
anywhere. Installing enables nothing: see spank_preflight(8).

%prep
%setup -q

%build
make SLURM_INCLUDE=%{slurm_include}

%install
make install DESTDIR=%{buildroot} PREFIX=%{_prefix} LIBDIR=%{_libdir}

%files
%{_bindir}/slurm-preflight
%{_libdir}/slurm/spank_preflight.so
%{_datadir}/slurm-preflight
%doc %{_datadir}/doc/slurm-preflight
%{_mandir}/man1/slurm-preflight*.1*
%{_mandir}/man8/spank_preflight.8*
%{_datadir}/bash-completion/completions/slurm-preflight
%{_datadir}/zsh/site-functions/_slurm-preflight
%{_datadir}/fish/vendor_completions.d/slurm-preflight.fish
