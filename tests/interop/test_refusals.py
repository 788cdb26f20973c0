"""Lines of C++ that would go wrong do not compile, and the compiler says what to do."""

import pytest
from harness import SOURCE, run

KEEP = "keep the temporary in a variable"
ADAPT = "include <tensord/eigen.h>"


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ('float* p = store.open("t").data<float>();', KEEP),
        ('void* p = store.open("t").data_ptr();', KEEP),
        ('float* p = store.open("t")[0].t().data<float>();', KEEP),
        ("float* p = t.t().contiguous().data<float>();", KEEP),
        ('auto* p = store.bundle("b")["w"].data<const float>();', KEEP),
        ('std::span<float> s = store.open("t").span<float>();', KEEP),
        ('std::span<const float> s = store.open("t").span<float>();', KEEP),
        ('std::span<const float> s = store.channel("c").receive().span<const float>();', KEEP),
        ('auto* p = store.channel("c").receive().tensor().data<float>();', KEEP),
        ('auto text = store.table("rows")[0].text("k");', KEEP),
        ("Eigen::MatrixXf m; t.copy_(m.row(0));", ADAPT),
        ('Eigen::MatrixXf m; store.put("m", tensord::ArrayView(m, {2, 3}));', ADAPT),
        ('store.put("note", "text");', "pass a std::string_view"),
    ],
)
def test_it_names_the_remedy(line, remedy):
    program = "#include <Eigen/Core>\n" * ("Eigen" in line) + "#include <tensord/tensord.h>\n"
    program += f"void use(tensord::Store store, tensord::Tensor t) {{ {line} }}"
    flags = ["-std=c++20", "-fsyntax-only", f"-I{SOURCE}/include", "-I/usr/include/eigen3"]
    errors = run("c++", *flags, "-xc++", "-", input=program, status=1).stderr.splitlines()
    assert remedy in next(error for error in errors if "error" in error)
